// The operand types of the multistage GEMM's tensor core instructions, and how x is laid out for each. Needs MMA.
//
// A token's row is a run of stages. In bfloat16 a stage is 64 inputs as they are. Otherwise it is 16 bytes for each
// lane of a quad, with the inputs that the lane's weights meet, and then for INT8 and FP4 16 bytes of scales:
//
//   FP8   64 inputs. The token has one scale.
//   INT8  64 inputs. A float scale for each 32. Even stages have 16 more bytes, for formats with minimums: the sum of
//         each 32 of their inputs and the next stage's, as a bfloat16 and its remainder.
//   FP4   128 inputs. E4M3: a scale for each 16, in the order of `fp4_step`, under the token's own scale.
#pragma once
#include <runtime/common.cuh>

enum Mma { MMA_BF16, MMA_FP8, MMA_INT8, MMA_FP4 };  // As in spec.py.

constexpr int STAGE_CELLS = MMA == MMA_FP4 ? 2 : 1, X_PIECES = MMA == MMA_BF16 ? 8 : 4;
constexpr bool HAS_GROUP_SCALES = MMA == MMA_INT8 || MMA == MMA_FP4;
constexpr int X_STAGE_PIECES = X_PIECES + HAS_GROUP_SCALES + (MMA == MMA_INT8);  // Of 16 bytes.
constexpr bool HAS_TOKEN_SCALES = MMA == MMA_FP8 || MMA == MMA_FP4;

// Which 16 inputs of a cell the FP4 instruction takes as each of its four groups. A lane feeds groups q / 2 and
// 2 + q / 2, and in this order their weights are adjacent words.
__host__ __device__ constexpr int fp4_step(int group) { return group % 2 * 2 + group / 2; }
