// The worker pool and its memory. All memory is allocated before the parallel region, so that std::bad_alloc reaches
// the caller.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#include "../simd.h"

namespace fastloss {

constexpr int64_t kCacheLineBytes = 64;
constexpr int64_t kMinWorkPerThread = 1 << 20;  // the multiplications that amortize waking a thread

constexpr int64_t ceil_div(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple; }
constexpr int64_t round_up(int64_t count, int64_t multiple) { return ceil_div(count, multiple) * multiple; }

struct Range {
  int64_t start, count;
  int64_t get_stop() const { return start + count; }
};

// A range split into nonempty parts of nearly equal length.
struct Partition {
  Range range;
  int64_t length, count;

  // Splits into at most `max_parts` parts, whose length is divisible by `multiple`.
  Partition(Range range, int64_t max_parts, int64_t multiple = 1)
      : range(range),
        length(round_up(std::max<int64_t>(1, ceil_div(range.count, std::max<int64_t>(1, max_parts))), multiple)),
        count(ceil_div(range.count, length)) {}

  static Partition split_by_max_length(int64_t max_length, Range range, int64_t multiple = 1) {
    return {range, ceil_div(range.count, max_length), multiple};
  }

  Range operator[](int64_t index) const {
    return {range.start + index * length, std::clamp<int64_t>(range.count - index * length, 0, length)};
  }
};

// Owns the scratch buffers of one kernel call.
class Arena {
 public:
  // Returns uninitialized memory, aligned to a cache line.
  template <class T>
  T* allocate(int64_t count) {
    void* data = nullptr;
    if (posix_memalign(&data, kCacheLineBytes, std::max<int64_t>(1, count) * sizeof(T))) throw std::bad_alloc();
    blocks_.push_back(Block(data, free));
    bytes_ += count * sizeof(T);
    return static_cast<T*>(data);
  }

  template <class T>
  T* allocate_filled(int64_t count, T value) {
    T* data = allocate<T>(count);
    std::fill_n(data, count, value);
    return data;
  }

  int64_t get_allocated_bytes() const { return bytes_; }

 private:
  using Block = std::unique_ptr<void, void (*)(void*)>;
  std::vector<Block> blocks_;
  int64_t bytes_ = 0;
};

// A scope guard that flushes this thread's subnormal results to zero. Classes with low logits have subnormal gradients,
// on which x86 is up to 100 times slower.
class FlushSubnormals {
#ifdef __SSE__
  static constexpr unsigned kMaskAllExceptionsAndFlush = 0x9f80;
  const unsigned saved_ = __builtin_ia32_stmxcsr();

 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(kMaskAllExceptionsAndFlush); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }
#endif
};

struct WorkerLimits {
  int64_t num_threads, num_tasks;
  double work;              // in multiplications
  int64_t available_bytes;  // for all of the call's scratch memory
};

// Runs tasks in parallel. A Worker is the private state of one thread.
template <class Worker>
class WorkerPool {
 public:
  // Creates at least one worker, and as many more as `limits` allows.
  template <class MakeWorker>
  WorkerPool(WorkerLimits limits, const Arena& arena, MakeWorker make_worker) : num_threads_(limits.num_threads) {
    const size_t max_workers =
        std::min({double(limits.num_threads), double(limits.num_tasks), limits.work / kMinWorkPerThread});
    const int64_t shared_bytes = arena.get_allocated_bytes();
    workers.push_back(make_worker());
    const int64_t worker_bytes = arena.get_allocated_bytes() - shared_bytes;
    while (workers.size() < max_workers && arena.get_allocated_bytes() + worker_bytes <= limits.available_bytes)
      workers.push_back(make_worker());
  }

  // Calls run_task(worker, task) for every task. Tasks start in order, so a task may wait for an earlier one.
  template <class RunTask>
  void run_tasks(int64_t num_tasks, RunTask run_task) {
    std::atomic<int64_t> next_rank{0}, next_task{0};
    // Always requesting PyTorch's thread count lets OpenMP reuse its threads.
#pragma omp parallel num_threads(num_threads_) if (workers.size() > 1)
    {
      [[maybe_unused]] const FlushSubnormals flush_guard;
      const size_t rank = next_rank++;
      for (int64_t task; rank < workers.size() && (task = next_task++) < num_tasks;) run_task(workers[rank], task);
    }
  }

  std::vector<Worker> workers;

 private:
  int num_threads_;
};

// A ticket lock that serializes tasks in a fixed order.
class alignas(kCacheLineBytes) Sequencer {
 public:
  void wait_for_ticket(int64_t ticket) const {
    while (current_ticket_.load(std::memory_order_acquire) != ticket) std::this_thread::yield();
  }
  void advance_ticket() { current_ticket_.fetch_add(1, std::memory_order_release); }

 private:
  std::atomic<int64_t> current_ticket_{0};
};

}  // namespace fastloss
