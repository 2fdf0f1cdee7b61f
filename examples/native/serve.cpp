// Answers several requests at once, each on a thread of its own, from one loaded program.
//
//     serve PROGRAM < floats
//
// The program takes float32[batch, ...] and gives scores. Each row of the raw input is a request,
// whose best class is printed.

#include <algorithm>
#include <future>
#include <iostream>
#include <vector>
#include <vitrify/vitrify.hpp>

namespace {

int best_class(const vitrify::Program& program, const vitrify::Tensor& row) {
  vitrify::Options options;
  options.threads = 1;  // The requests already keep the cores busy.
  const vitrify::Tensor scores = program.run({row}, options).at(0);
  const float* first = scores.data<float>();
  return static_cast<int>(std::max_element(first, first + scores.size()) - first);
}

bool read(const vitrify::Tensor& row) {
  const auto bytes = static_cast<std::streamsize>(row.size() * sizeof(float));
  return bytes > 0 && std::cin.read(static_cast<char*>(row.data<void>()), bytes);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: serve PROGRAM < floats");
  const vitrify::Program program = vitrify::Program::load(argv[1]);
  vitrify::Shape shape = program.inputs().at(0).opt_shape;
  shape.at(0) = 1;

  std::vector<std::future<int>> answers;
  while (true) {
    const vitrify::Tensor row = vitrify::Tensor::allocate(VITRIFY_FLOAT32, shape);
    if (!read(row)) break;
    answers.push_back(std::async(std::launch::async, best_class, std::cref(program), row));
  }
  for (std::future<int>& answer : answers) std::cout << answer.get() << '\n';
} catch (const std::exception& error) {
  std::cerr << "serve: " << error.what() << '\n';
  return 1;
}
