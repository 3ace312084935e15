// Winograd's F(4x4, 3x3) evaluates its polynomials at 0, +-A, +-B and infinity. These points round
// less than 1 and 2 would.

#define A 0.625f
#define B 1.5f
