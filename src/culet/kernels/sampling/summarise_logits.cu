// Pass 1 of sampling: each warp reduces one segment of a row's logits to a Summary.
#include <sampling/sampling.cuh>

struct Args {
  const float* logits;
  const Row* rows;
  const Settings* settings;
  const int* live;  // If given, it is zero for a segment of nothing but -inf.
  Summary* summaries;
};

KERNEL(summarise_logits) {
  pdl_trigger();
  pdl_wait();
  const Row row = args.rows[blockIdx.y];
  const int segment = blockIdx.x * WARPS + threadIdx.x / 32, index = blockIdx.y * NUM_SEGMENTS + segment;
  const bool is_empty = args.live && !args.live[index];
  if (is_empty && threadIdx.x % 32 == 0) args.summaries[index] = {minus_infinity(), 0, 0.f, 0.f};
  if (is_empty || row.slot < 0) return;
  const Settings settings = args.settings[row.slot];
  const LaneLogits logits(args.logits + u64(blockIdx.y) * VOCAB_SIZE, segment);

  float largest = minus_infinity();
  logits.for_each([&](float logit, int) { largest = fmaxf(largest, logit == logit ? logit : -minus_infinity()); });
  largest = reduce_lanes<32>(largest, Max{});
  Summary summary = {largest, 0, 0.f, 0.f};

  if (is_finite(largest)) {
    if (draws_in_segments(settings)) {
      const Draw draw(settings, row.position, largest);
      Ranked best = NO_ENTRY;
      logits.for_each([&](float logit, int token) { best = max(best, draw.entry(logit, token)); });
      summary.winner = token_of(across_lanes(best, Larger{}));
      if (settings.top_p < 1.f && !has_top_k(settings)) {
        logits.for_each([&](float logit, int) { summary.tempered_mass += draw.mass(logit); });
        summary.tempered_mass = reduce_lanes<32>(summary.tempered_mass, Sum{});
      }
    } else {
      int first = VOCAB_SIZE;
      logits.for_each([&](float logit, int token) { first = logit == largest ? min(first, token) : first; });
      summary.winner = -across_lanes(-first, Larger{});
    }
    if (settings.num_logprobs >= 0) {
      logits.for_each([&](float logit, int) { summary.mass += fast_exp2((logit - largest) * LOG2_E); });
      summary.mass = reduce_lanes<32>(summary.mass, Sum{});
    }
  }
  if (threadIdx.x % 32 == 0) args.summaries[index] = summary;
}
