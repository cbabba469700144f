// The list of the per-sample kernels. The entry point of each is fastloss_<name>.
#pragma once

#include "batch.h"
#include "loss.h"
#include "repface.h"

#define FL_PER_SAMPLE_KERNELS(DEFINE)                          \
  DEFINE(prepare_batch, PrepareBatch)                          \
  DEFINE(fill_extra_stats, FillExtraStats)                     \
  DEFINE(compute_embedding_gradient, ComputeEmbeddingGradient) \
  DEFINE(increment_calls, IncrementCalls)                      \
  DEFINE(draw_optional_mask, DrawOptionalMask)                 \
  DEFINE(observe_adaface, ObserveAdaface)                      \
  DEFINE(compute_mining_threshold, ComputeMiningThreshold)     \
  DEFINE(compute_loss_and_jacobian, ComputeLossAndJacobian)    \
  DEFINE(compute_schedule, ComputeSchedule)                    \
  DEFINE(look_up_state, LookUpState)                           \
  DEFINE(apply_rule, ApplyRule)
