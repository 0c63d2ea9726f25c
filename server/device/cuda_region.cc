#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <deque>
#include <memory>
#include <string>

#include "server/device/error.h"
#include "server/device/region.h"

namespace vecreduce::device {
namespace {

// Memory is mapped, and given back, in pieces of at most this size.
constexpr size_t kPieceBytes = size_t{256} << 20;

template <typename Function>
Function* Find(const char* name) {
  void* function = nullptr;
  const cudaError_t result =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  if (result != cudaSuccess || function == nullptr) {
    throw Error(Error::Kind::kRejected, std::string("the CUDA driver lacks ") + name);
  }
  return reinterpret_cast<Function*>(function);
}

// Looked up at run time: a program linked to libcuda would not start without a driver.
struct EntryPoints {
  decltype(&cuGetErrorName) error_name = Find<decltype(cuGetErrorName)>("cuGetErrorName");
  decltype(&cuDeviceGetAttribute) attribute =
      Find<decltype(cuDeviceGetAttribute)>("cuDeviceGetAttribute");
  decltype(&cuMemGetAllocationGranularity) granularity =
      Find<decltype(cuMemGetAllocationGranularity)>("cuMemGetAllocationGranularity");
  decltype(&cuMemAddressReserve) reserve =
      Find<decltype(cuMemAddressReserve)>("cuMemAddressReserve");
  decltype(&cuMemAddressFree) unreserve = Find<decltype(cuMemAddressFree)>("cuMemAddressFree");
  decltype(&cuMemCreate) create = Find<decltype(cuMemCreate)>("cuMemCreate");
  decltype(&cuMemRelease) release = Find<decltype(cuMemRelease)>("cuMemRelease");
  decltype(&cuMemMap) map = Find<decltype(cuMemMap)>("cuMemMap");
  decltype(&cuMemUnmap) unmap = Find<decltype(cuMemUnmap)>("cuMemUnmap");
  decltype(&cuMemSetAccess) set_access = Find<decltype(cuMemSetAccess)>("cuMemSetAccess");
};

const EntryPoints& Cu() {
  static const EntryPoints entry_points;
  return entry_points;
}

// A lost device is left for the next wait on a stream to report, which can tell for certain.
void Check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  Cu().error_name(result, &name);
  throw Error(
      result == CUDA_ERROR_OUT_OF_MEMORY ? Error::Kind::kOutOfMemory : Error::Kind::kRejected,
      std::string(what) + ": " + (name != nullptr ? name : "unknown error"));
}

class CudaRegion final : public Region {
 public:
  CudaRegion(const CUmemAllocationProp& memory, size_t page, CUdeviceptr base, size_t capacity)
      : memory_(memory), page_(page), base_(base), capacity_(capacity) {}

  ~CudaRegion() override {
    Shrink(0);
    Cu().unreserve(base_, capacity_);
  }

  std::byte* data() const override { return std::bit_cast<std::byte*>(base_); }
  size_t capacity() const override { return capacity_; }
  size_t backed() const override {
    return pieces_.empty() || pieces_.front().offset > 0 ? 0 : backed_;
  }

  void Grow(size_t bytes) override {
    const size_t before = backed_;
    const size_t end = (bytes + page_ - 1) / page_ * page_;
    if (end <= backed_) return;
    Bind();
    try {
      while (backed_ < end) MapPiece(std::min(end - backed_, kPieceBytes));
    } catch (const Error&) {
      Shrink(before);
      throw;
    }
  }

  void Shrink(size_t bytes) override {
    Bind();
    for (; !pieces_.empty() && pieces_.back().offset >= bytes; pieces_.pop_back()) {
      backed_ = pieces_.back().offset;
      Cu().unmap(base_ + backed_, pieces_.back().bytes);
    }
  }

  void DiscardFront(size_t bytes) override {
    Bind();
    for (; !pieces_.empty(); pieces_.pop_front()) {
      const Piece& piece = pieces_.front();
      if (piece.offset + piece.bytes > bytes) break;
      Cu().unmap(base_ + piece.offset, piece.bytes);
    }
  }

 private:
  struct Piece {
    size_t offset;
    size_t bytes;
  };

  // Driver calls, unlike the runtime's, do not give a new thread its context.
  void Bind() const { cudaSetDevice(memory_.location.id); }

  void MapPiece(size_t bytes) {
    CUmemGenericAllocationHandle handle = 0;
    Check(Cu().create(&handle, bytes, &memory_, 0), "cuMemCreate");
    const CUdeviceptr address = base_ + backed_;
    const CUresult mapped = Cu().map(address, bytes, 0, handle, 0);
    Cu().release(handle);  // the mapping now owns the memory
    Check(mapped, "cuMemMap");
    pieces_.push_back({backed_, bytes});
    backed_ += bytes;
    const CUmemAccessDesc access{memory_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    Check(Cu().set_access(address, bytes, &access, 1), "cuMemSetAccess");
  }

  CUmemAllocationProp memory_;
  size_t page_;
  CUdeviceptr base_;
  size_t capacity_;
  size_t backed_ = 0;
  std::deque<Piece> pieces_;
};

}  // namespace

std::unique_ptr<Region> ReserveCudaRegion(size_t capacity) {
  CUmemAllocationProp memory{};
  memory.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  cudaGetDevice(&memory.location.id);
  cudaSetDevice(memory.location.id);

  int supported = 0;
  Check(Cu().attribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                       memory.location.id),
        "cuDeviceGetAttribute");
  if (supported == 0) return nullptr;

  size_t page = 0;
  Check(Cu().granularity(&page, &memory, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "cuMemGetAllocationGranularity");
  capacity = (capacity + page - 1) / page * page;
  CUdeviceptr base = 0;
  const CUresult reserved = Cu().reserve(&base, capacity, 0, 0, 0);
  if (reserved == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  Check(reserved, "cuMemAddressReserve");
  return std::make_unique<CudaRegion>(memory, page, base, capacity);
}

}  // namespace vecreduce::device
