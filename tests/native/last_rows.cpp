// The CPU driver on only the last rows of a batch, so that the rest of a huge gradient is never touched.
#define fastloss_compute_lcp compute_lcp_all_rows
#define fastloss_compute_ordinal compute_ordinal_all_rows
#include "cpu.cpp"
#undef fastloss_compute_lcp
#undef fastloss_compute_ordinal

using namespace fastloss;

template <class Loss, class ThreadGroup>
int process_last_rows(const LossArgs& args) {
  if (args.grad_logits.data) {
    ThreadGroup::template process_chunk<Loss, true>(args, std::max<int64_t>(args.num_rows - 20, 0), args.num_rows);
  }
  return 0;
}

extern "C" int fastloss_compute_lcp(const LossArgs* args) {
  return process_last_rows<LcpLoss, RowPerLane<float>>(*args);
}
extern "C" int fastloss_compute_ordinal(const LossArgs* args) {
  return process_last_rows<OrdinalLoss, ColumnPerLane<float>>(*args);
}
