// Runs the kernel FL_KERNEL of the CUDA source FL_SOURCE on a CPU. A block's threads are coroutines that yield at each
// barrier and shuffle.
//
// A warp runs as far as it can before the next starts, odd blocks schedule their threads in reverse order, and dynamic
// shared memory is initialized to NaN, so a missing barrier or an uninitialized read changes the result.
#define __assert_fail report_assertion  // so that a failed assert ends the launch, not the process
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <cstring>
#include <vector>

#define __device__
#define __global__ inline  // so that the source's other kernels are not compiled
#define __launch_bounds__(...)
#define __shared__ thread_local

namespace fastloss {
thread_local double shared[48 * 1024 / sizeof(double)];  // the dynamic shared memory
}

static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kMaxThreads = 1024, kWarpSize = 32;
enum State { kAtBlockBarrier, kAtWarpBarrier, kFinished };
static ucontext_t scheduler, threads[kMaxThreads];
static State states[kMaxThreads];
static const char *argument_bytes, *failed_assertion;

static void yield(State state) {
  states[threadIdx.x] = state;
  swapcontext(&threads[threadIdx.x], &scheduler);
}

}  // namespace emulator

extern "C" void report_assertion(const char* expression, const char*, unsigned, const char*) noexcept {
  emulator::failed_assertion = expression;
  setcontext(&emulator::scheduler);
  __builtin_unreachable();
}

inline void __syncthreads() { emulator::yield(emulator::kAtBlockBarrier); }

// Supports only the mask of a full warp.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  assert(mask == 0xffffffffu && unsigned(lane_mask) < emulator::kWarpSize);
  static T values[emulator::kMaxThreads];
  values[threadIdx.x] = value;
  emulator::yield(emulator::kAtWarpBarrier);
  value = values[threadIdx.x ^ lane_mask];
  emulator::yield(emulator::kAtWarpBarrier);
  return value;
}

#include FL_SOURCE

namespace emulator {

using namespace fastloss;  // an extern "C" kernel is named without its namespace

template <class Argument>
Argument deduce_argument(void (*)(Argument));
using Argument = decltype(deduce_argument(FL_KERNEL));

static void run_thread() {
  alignas(Argument) char bytes[sizeof(Argument)];
  FL_KERNEL(*static_cast<Argument*>(memcpy(bytes, argument_bytes, sizeof bytes)));
  states[threadIdx.x] = kFinished;
}

static bool have_same_state(unsigned start, unsigned count) {
  return std::count(states + start, states + start + count, states[start]) == count;
}

// Returns an error message, or null.
static const char* run_block() {
  constexpr size_t kStackBytes = 32 * 1024;
  static std::vector<char> stacks;
  stacks.resize(blockDim.x * kStackBytes);
  for (unsigned t = 0; t < blockDim.x; ++t) {
    getcontext(&threads[t]);
    threads[t].uc_stack = {&stacks[t * kStackBytes], 0, kStackBytes};
    threads[t].uc_link = &scheduler;
    makecontext(&threads[t], run_thread, 0);
  }
  do {
    for (unsigned start = 0; start < blockDim.x; start += kWarpSize) {
      do {
        for (unsigned i = start; i < start + kWarpSize; ++i) {
          threadIdx.x = blockIdx.x % 2 ? blockDim.x - 1 - i : i;
          swapcontext(&scheduler, &threads[threadIdx.x]);
          if (failed_assertion) return failed_assertion;
        }
        if (!have_same_state(threadIdx.x / kWarpSize * kWarpSize, kWarpSize)) return "divergent barrier or shuffle";
      } while (states[threadIdx.x] == kAtWarpBarrier);
    }
    if (!have_same_state(0, blockDim.x)) return "divergent barrier";
  } while (states[0] != kFinished);
  return nullptr;
}

// Runs the blocks from `first_block` on. Returns an error message, or null.
extern "C" __attribute__((visibility("default"))) const char* launch_kernel(unsigned first_block, unsigned num_blocks,
                                                                            unsigned block_size, unsigned shared_bytes,
                                                                            const char* argument, unsigned size) {
  if (num_blocks == 0 || block_size == 0 || block_size % kWarpSize || block_size > kMaxThreads ||
      shared_bytes > sizeof fastloss::shared) {
    return "invalid launch geometry";
  }
  if (size != sizeof(Argument)) return "the size of `argument` differs from that of the kernel's parameter";
  gridDim.x = num_blocks, blockDim.x = block_size, argument_bytes = argument, failed_assertion = nullptr;
  for (blockIdx.x = first_block; blockIdx.x < num_blocks; ++blockIdx.x) {
    auto* memory = reinterpret_cast<unsigned char*>(fastloss::shared);
    memset(memory, 0xff, sizeof fastloss::shared);
    if (const char* error = run_block()) return error;
    for (size_t i = shared_bytes; i < sizeof fastloss::shared; ++i) {
      if (memory[i] != 0xff) return "write past shared memory";
    }
  }
  return nullptr;
}

}  // namespace emulator
