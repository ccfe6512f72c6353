// Before a backward pass, autograd asks the CUDA driver whether each GPU has a context. Python cannot answer for it.
#include <ATen/detail/CUDAHooksInterface.h>

namespace {
struct OneGpu final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
}  // namespace

// torch has no setter for its hooks, so ours are built in their place. Neither class has any data.
extern "C" void answer_for_the_driver() {
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) OneGpu;
}
