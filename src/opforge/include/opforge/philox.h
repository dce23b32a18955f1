// Random numbers from a contract's Seed, the same on every platform: Philox4x32-10.
//
//   const opforge::Philox random(seed);              // args.seed.data<int64_t>(), on the device
//   const auto numbers = random.uniform(index / 4);  // for four neighbouring elements
//
// There is no state: a number depends only on the seed and on where it is asked for. So threads may
// share the work in any way, and a backward kernel can make the same numbers again.
#pragma once

#include <opforge/floats.h>

namespace opforge {

class Philox {
 public:
  template <typename T>
  struct Four {
    T items[4];

    OPFORGE_ANYWHERE T operator[](int index) const { return items[index]; }
  };

  // Reads the Seed's memory, so on a GPU make it inside the kernel.
  OPFORGE_ANYWHERE explicit Philox(const int64_t* seed) : key_(seed[0]), offset_(seed[1]) {}

  // 128 random bits. Each pair of index and draw gives others: count draws where one index needs
  // more.
  OPFORGE_ANYWHERE Four<uint32_t> bits(uint64_t index, uint64_t draw = 0) const {
    const uint64_t offset = offset_ + draw;
    uint32_t a = low(offset), b = high(offset), c = low(index), d = high(index);
    uint32_t key_low = low(key_), key_high = high(key_);
    for (int round = 0; round < 10; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * a, second = uint64_t{0xCD9E8D57} * c;
      a = high(second) ^ b ^ key_low, b = low(second);
      c = high(first) ^ d ^ key_high, d = low(first);
      key_low += 0x9E3779B9, key_high += 0xBB67AE85;
    }
    return {{a, b, c, d}};
  }

  // Four multiples of 2^-24 in [0, 1).
  OPFORGE_ANYWHERE Four<float> uniform(uint64_t index, uint64_t draw = 0) const {
    const Four<uint32_t> words = bits(index, draw);
    return {{unit(words[0]), unit(words[1]), unit(words[2]), unit(words[3])}};
  }

 private:
  OPFORGE_ANYWHERE static uint32_t low(uint64_t value) { return static_cast<uint32_t>(value); }
  OPFORGE_ANYWHERE static uint32_t high(uint64_t value) { return low(value >> 32); }
  OPFORGE_ANYWHERE static float unit(uint32_t word) { return (word >> 8) * (1.0f / (1 << 24)); }

  uint64_t key_, offset_;
};

}  // namespace opforge
