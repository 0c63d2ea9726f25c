// Uploads three vectors, and finds the two closest to a query.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "vecreduce/v1"
)

func put(ctx context.Context, conn *grpc.ClientConn, name string, rows *pb.Tensor) error {
	upload, err := pb.NewTensorServiceClient(conn).Put(ctx)
	if err != nil {
		return err
	}
	// A large tensor is sent as many such blocks. After io.EOF, CloseAndRecv has the cause.
	err = upload.Send(&pb.PutRequest{Name: name, Rows: rows, Ttl: durationpb.New(time.Minute)})
	if err != nil && err != io.EOF {
		return err
	}
	_, err = upload.CloseAndRecv()
	return err
}

func search(address string) error {
	conn, err := grpc.Dial(address, grpc.WithInsecure(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(256<<20)))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	docs := &pb.Tensor{Shape: []int64{3, 2}, Floats: []float32{1, 0, 0, 1, 3, 4}}
	if err := put(ctx, conn, "example.docs", docs); err != nil {
		return err
	}
	reply, err := pb.NewReductionServiceClient(conn).Similarity(ctx, &pb.SimilarityRequest{
		Queries: &pb.Tensor{Floats: []float32{6, 8}},
		Corpus:  &pb.Tensor{Name: "example.docs"},
		TopK:    proto.Int32(2),
	})
	if err != nil {
		return err
	}
	for i, row := range reply.Indices.Ints {
		fmt.Printf("row %d: %.2f\n", row, reply.Scores.Floats[i])
	}
	return nil
}

func main() {
	address := "127.0.0.1:50051"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	if err := search(address); err != nil {
		log.Fatal(err)
	}
}
