// Prints how alike the first text is to each of the others.
//
//     embed PROGRAM TEXT TEXT...

#include <cstdio>
#include <numeric>
#include <vitrify/vitrify.hpp>

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::fputs("usage: embed PROGRAM TEXT TEXT...\n", stderr);
    return 1;
  }
  const auto program = vitrify::Program::load(argv[1]);
  const vitrify::Tensor vectors = program.run(program.tokenize({argv + 2, argv + argc}))[0];
  const float* first = vectors.data<float>();
  const int64_t width = vectors.shape()[1];
  for (int64_t row = 1; row < vectors.shape()[0]; ++row) {
    std::printf("%f\n", std::inner_product(first, first + width, first + row * width, 0.0));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "embed: %s\n", error.what());
  return 1;
}
