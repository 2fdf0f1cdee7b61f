/* Prints the best class for each row of a batch.
 *
 *     classify PROGRAM BATCH < floats
 *
 * The program takes float32[batch, ...] and gives float32[batch, classes]. The input's elements
 * come raw, as NumPy's `tofile` writes them.
 */
#include <stdio.h>
#include <stdlib.h>
#include <vitrify/vitrify.h>

enum { MOST_AXES = 8 };

static void die(const char* message) {
  fprintf(stderr, "classify: %s\n", message);
  exit(EXIT_FAILURE);
}

static void check(vitrify_error* error) {
  if (error != NULL) die(vitrify_error_message(error));
}

/* Gives the tensor memory, and returns how many elements it has. */
static size_t allocate(vitrify_tensor* tensor) {
  size_t count = 1;
  for (int32_t axis = 0; axis < tensor->rank; ++axis) count *= (size_t)tensor->shape[axis];
  tensor->data = calloc(count, vitrify_dtype_size(tensor->dtype));
  if (tensor->data == NULL) die("out of memory");
  return count;
}

int main(int argc, char** argv) {
  if (argc != 3) die("usage: classify PROGRAM BATCH < floats");

  vitrify_program* program;
  check(vitrify_load(argv[1], NULL, &program));
  const vitrify_port* from = vitrify_input(program, 0);
  const vitrify_port* to = vitrify_output(program, 0);
  if (from == NULL || from->rank > MOST_AXES || to == NULL || to->rank != 2) {
    die("the program is not a classifier");
  }

  int64_t input_shape[MOST_AXES] = {atoi(argv[2])};
  for (int32_t axis = 1; axis < from->rank; ++axis) input_shape[axis] = from->opt_shape[axis];
  vitrify_tensor input = {NULL, VITRIFY_FLOAT32, from->rank, input_shape, NULL};

  int64_t output_shape[2];
  check(vitrify_output_shape(program, &input, 1, 0, output_shape));
  vitrify_tensor output = {NULL, VITRIFY_FLOAT32, 2, output_shape, NULL};

  const size_t count = allocate(&input);
  if (fread(input.data, sizeof(float), count, stdin) != count) die("the input is too short");
  allocate(&output);
  check(vitrify_run(program, &input, 1, &output, 1, NULL));

  for (int64_t row = 0; row < output_shape[0]; ++row) {
    const float* scores = (const float*)output.data + row * output_shape[1];
    int best = 0;
    for (int i = 1; i < output_shape[1]; ++i) best = scores[i] > scores[best] ? i : best;
    printf("%d\n", best);
  }

  free(input.data);
  free(output.data);
  vitrify_program_free(program);
  return EXIT_SUCCESS;
}
