/* Prints what a language model makes of a prompt, as it comes.
 *
 *     generate PROGRAM PROMPT TOKENS
 */
#include <stdio.h>
#include <stdlib.h>
#include <vitrify/vitrify.h>

static void check(vitrify_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "generate: %s\n", vitrify_error_message(error));
  exit(EXIT_FAILURE);
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fputs("usage: generate PROGRAM PROMPT TOKENS\n", stderr);
    return EXIT_FAILURE;
  }
  vitrify_program* program;
  check(vitrify_load(argv[1], NULL, &program));

  const char* prompt = argv[2];
  vitrify_request request = VITRIFY_REQUEST_INIT;
  request.prompts = &prompt;
  request.prompt_count = 1;
  request.max_tokens = atoi(argv[3]);
  vitrify_generation* generation;
  check(vitrify_generate(program, &request, NULL, &generation));

  for (;;) {
    const vitrify_piece* piece;
    check(vitrify_next_piece(generation, &piece));
    if (piece == NULL) break;
    fwrite(piece->text, 1, piece->text_size, stdout);
    fflush(stdout);
  }
  putchar('\n');

  vitrify_generation_free(generation);
  vitrify_program_free(program);
  return EXIT_SUCCESS;
}
