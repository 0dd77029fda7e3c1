// What becomes of a product's sums, as `Finish` in product_tiles.py numbers it.
#pragma once

// Under GATE_UP the weight is `outputs` rows of gate and then as many of up.
enum Finish { SUMS, GATE_UP, GATE_FACTOR, LOGITS };

constexpr int COLUMNS = FINISH == GATE_UP ? ROWS / 2 : ROWS;  // Of the output, from a block's or a tile's ROWS.
