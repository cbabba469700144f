// The CPU driver of the per-sample kernels. One thread runs a task.
#pragma once

#include "kernels.h"

namespace fastloss::per_sample {

struct SingleThread {
  using V = Vector<float>;
  static constexpr int64_t rank = 0, kSize = 1;

  template <class T>
  FL_INLINE T sum(T value) const {
    return value;
  }
};

// Returns whether the inputs were valid.
template <class Kernel>
bool run_tasks(const Kernel& kernel, int64_t num_tasks, int num_threads) {
  bool is_valid = true;
  if (num_threads == 1) {  // entering even a serial OpenMP region costs microseconds
    for (int64_t task = 0; task < num_tasks; ++task) is_valid = kernel.run(SingleThread{}, task) && is_valid;
    return is_valid;
  }
#pragma omp parallel for schedule(static, 4) reduction(&& : is_valid) num_threads(num_threads)
  for (int64_t task = 0; task < num_tasks; ++task) is_valid = kernel.run(SingleThread{}, task) && is_valid;
  return is_valid;
}

}  // namespace fastloss::per_sample

#define FL_DEFINE_CPU_KERNEL(name, Kernel)                                                                          \
  extern "C" __attribute__((visibility("default"))) int fastloss_##name(const fastloss::per_sample::Kernel* kernel, \
                                                                        int num_tasks, int num_threads) {           \
    return fastloss::per_sample::run_tasks(*kernel, num_tasks, num_threads);                                        \
  }
FL_PER_SAMPLE_KERNELS(FL_DEFINE_CPU_KERNEL)
