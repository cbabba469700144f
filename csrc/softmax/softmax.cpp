// The entry points of the native margin softmax library.
#include "../per_sample/cpu.h"
#include "forward.h"
#include "top_k.h"
#include "weight_gradient.h"

namespace fastloss {
namespace {

template <class Function>
int64_t catch_out_of_memory(Function function) {
  try {
    return function();
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

template <template <class> class Kernel, class... Arguments>
int64_t launch_kernel(const ForwardArgs& args, const Arguments&... arguments) {
  return catch_out_of_memory([&] {
    if (args.precision == kBFloat16) return Kernel<BFloat16Formats>(args, arguments...).run();
    if (args.precision == kFloat16) return Kernel<Float16Formats>(args, arguments...).run();
    return Kernel<Float32Formats>(args, arguments...).run();
  });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {
int64_t fastloss_compute_forward(const ForwardArgs* args, const ForwardResult* result) {
  return launch_kernel<ForwardKernel>(*args, *result);
}

int64_t fastloss_compute_weight_gradient(const ForwardArgs* args, const GradientRecord* record,
                                         const GradientDestination* destination) {
  return launch_kernel<WeightGradientKernel>(*args, *record, *destination);
}

int64_t fastloss_find_top_classes(const ForwardArgs* args, const TopKResult* out) {
  return catch_out_of_memory([&] {
    const bool use_screening =
        out->k * 32 <= args->num_sampled_classes;  // recomputing k cosines in float32 is then cheap
    return use_screening ? TopKKernel<BFloat16Formats>(*args, *out).run()
                         : TopKKernel<Float32Formats>(*args, *out).run();
  });
}

int64_t fastloss_apply_update(const OptimizerStep* optimizer_step, const RowUpdateArgs* rows) {
  return catch_out_of_memory([&] { return apply_update(*optimizer_step, *rows); });
}
}
#pragma GCC visibility pop

}  // namespace fastloss
