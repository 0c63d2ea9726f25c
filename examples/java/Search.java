import com.google.protobuf.Duration;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.stub.StreamObserver;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import vecreduce.v1.PutRequest;
import vecreduce.v1.PutResponse;
import vecreduce.v1.ReductionServiceGrpc;
import vecreduce.v1.SimilarityRequest;
import vecreduce.v1.SimilarityResponse;
import vecreduce.v1.Tensor;
import vecreduce.v1.TensorServiceGrpc;

/** Uploads three vectors, and finds the two closest to a query. */
public final class Search {
  public static void main(String[] args) throws Exception {
    ManagedChannel channel =
        ManagedChannelBuilder.forTarget(args.length > 0 ? args[0] : "127.0.0.1:50051")
            .usePlaintext()
            .maxInboundMessageSize(256 << 20)
            .build();
    try {
      Tensor docs =
          Tensor.newBuilder()
              .addAllShape(List.of(3L, 2L))
              .addAllFloats(List.of(1f, 0f, 0f, 1f, 3f, 4f))
              .build();
      put(channel, "example.docs", docs).get(30, TimeUnit.SECONDS);

      SimilarityResponse reply =
          ReductionServiceGrpc.newBlockingStub(channel)
              .withDeadlineAfter(30, TimeUnit.SECONDS)
              .similarity(
                  SimilarityRequest.newBuilder()
                      .setQueries(Tensor.newBuilder().addAllFloats(List.of(6f, 8f)))
                      .setCorpus(Tensor.newBuilder().setName("example.docs"))
                      .setTopK(2)
                      .build());
      for (int i = 0; i < reply.getIndices().getIntsCount(); i++) {
        long row = reply.getIndices().getInts(i);
        System.out.printf(Locale.ROOT, "row %d: %.2f%n", row, reply.getScores().getFloats(i));
      }
    } finally {
      channel.shutdownNow();
    }
  }

  private static CompletableFuture<PutResponse> put(
      ManagedChannel channel, String name, Tensor rows) {
    CompletableFuture<PutResponse> done = new CompletableFuture<>();
    StreamObserver<PutRequest> upload =
        TensorServiceGrpc.newStub(channel)
            .put(
                new StreamObserver<>() {
                  @Override
                  public void onNext(PutResponse reply) {
                    done.complete(reply);
                  }

                  @Override
                  public void onError(Throwable error) {
                    done.completeExceptionally(error);
                  }

                  @Override
                  public void onCompleted() {}
                });
    // A large tensor is sent as many such blocks.
    Duration ttl = Duration.newBuilder().setSeconds(60).build();
    upload.onNext(PutRequest.newBuilder().setName(name).setRows(rows).setTtl(ttl).build());
    upload.onCompleted();
    return done;
  }
}
