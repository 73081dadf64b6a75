// A stream for copies beside the device's own.
#pragma once

#include <utility>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "kernels/cuda/device.h"

namespace longleaf::cuda_kv {

class SideStream {
 public:
  static absl::StatusOr<SideStream> Create(CudaDevice& device) {
    SideStream side(device);
    ASSIGN_OR_RETURN(side.stream_, device.CreateStream());
    ASSIGN_OR_RETURN(side.may_start_, device.CreateEvent());
    ASSIGN_OR_RETURN(side.done_, device.CreateEvent());
    return side;
  }
  SideStream(SideStream&&) = default;
  ~SideStream() {
    if (stream_) device_.Check(cudaStreamSynchronize(stream_.get()), "finishing copies");
  }

  // What `queue` adds starts after all that the device's stream has now.
  void Fork(absl::FunctionRef<void(cudaStream_t)> queue) {
    constexpr std::string_view kWhat = "starting copies between the tiers";
    device_.Check(cudaEventRecord(may_start_.get(), device_.stream()), kWhat);
    device_.Check(cudaStreamWaitEvent(stream_.get(), may_start_.get()), kWhat);
    queue(stream_.get());
    device_.Check(cudaEventRecord(done_.get(), stream_.get()), kWhat);
    forked_ = true;
  }

  // Makes the device's stream wait for that.
  void Join() {
    if (!std::exchange(forked_, false)) return;
    device_.Check(cudaStreamWaitEvent(device_.stream(), done_.get()),
                  "waiting for copies between the tiers");
  }

 private:
  explicit SideStream(CudaDevice& device) : device_(device) {}

  CudaDevice& device_;
  CudaStream stream_;
  CudaEvent may_start_;
  CudaEvent done_;
  bool forked_ = false;
};

}  // namespace longleaf::cuda_kv
