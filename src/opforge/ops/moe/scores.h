// What moe_topk and its backward operator share on every device.
#pragma once

// Added to the sum of the chosen sigmoids, as in DeepSeek-V3.
inline constexpr float sigmoid_epsilon = 1e-20f;
