// The shuffles that AVX2 and AVX-512 share: all act within 16-byte lanes, so only the prefix differs.
//
// The including file defines MM(name), Reg, and load_rows(p, stride): 16 bytes from every fourth row.
#pragma once

namespace vabs {
namespace {

VABS_TARGET inline Vec narrow(const Vec v[4]) {
  return Vec(MM(packus_epi16)(MM(packs_epi32)(Reg(v[0]), Reg(v[1])), MM(packs_epi32)(Reg(v[2]), Reg(v[3]))));
}

VABS_TARGET inline void interleave(const Vec rows[4], Vec out[4]) {
  const Reg a = Reg(rows[0]), b = Reg(rows[1]), c = Reg(rows[2]), d = Reg(rows[3]);
  const Reg ab_low = MM(unpacklo_epi8)(a, b), ab_high = MM(unpackhi_epi8)(a, b);
  const Reg cd_low = MM(unpacklo_epi8)(c, d), cd_high = MM(unpackhi_epi8)(c, d);
  out[0] = Vec(MM(unpacklo_epi16)(ab_low, cd_low));
  out[1] = Vec(MM(unpackhi_epi16)(ab_low, cd_low));
  out[2] = Vec(MM(unpacklo_epi16)(ab_high, cd_high));
  out[3] = Vec(MM(unpackhi_epi16)(ab_high, cd_high));
}

VABS_TARGET inline void transpose(const uint8_t* pixels, int64_t stride, Vec rgb[3]) {
  static constexpr uint8_t kByChannel[16] = {0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11};
  const Reg by_channel = load_rows(kByChannel, 0);
  Reg rows[4];
  for (int i = 0; i < 4; ++i) rows[i] = MM(shuffle_epi8)(load_rows(pixels + i * stride, stride), by_channel);
  const Reg upper = MM(unpacklo_epi32)(rows[0], rows[1]), lower = MM(unpacklo_epi32)(rows[2], rows[3]);
  rgb[0] = Vec(MM(unpacklo_epi64)(upper, lower));
  rgb[1] = Vec(MM(unpackhi_epi64)(upper, lower));
  rgb[2] =
      Vec(MM(unpacklo_epi64)(MM(unpackhi_epi32)(rows[0], rows[1]), MM(unpackhi_epi32)(rows[2], rows[3])));
}

}  // namespace
}  // namespace vabs
