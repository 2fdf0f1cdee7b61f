/* libvitrify runs the programs that vitrify.export makes, without Python or PyTorch.
 *
 * This interface only grows: code that is built against one release works with every later one.
 * It is C99, and vitrify.hpp wraps it for C++.
 *
 * A function that can fail returns an error, which the caller frees, or else NULL. No function
 * keeps a pointer that it is given. Any number of threads may use one program at once.
 */
#ifndef VITRIFY_VITRIFY_H
#define VITRIFY_VITRIFY_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define VITRIFY_API __attribute__((visibility("default")))
#define VITRIFY_FALLIBLE VITRIFY_API __attribute__((warn_unused_result))
#else
#define VITRIFY_API
#define VITRIFY_FALLIBLE
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using) */

/* The release of the library, such as "0.1.0". */
VITRIFY_API const char* vitrify_version(void);

/* Errors ---------------------------------------------------------------------------------------*/

/* The kinds of failure. Later releases may add codes. */
typedef int32_t vitrify_code;
enum {
  VITRIFY_OK = 0,                 /* The code of NULL, which is no error. */
  VITRIFY_INVALID_ARGUMENT = 1,   /* Such as an input of the wrong dtype or shape. */
  VITRIFY_BAD_FILE = 2,           /* It is damaged, foreign, newer, or past a limit. */
  VITRIFY_SYSTEM_ERROR = 3,       /* The system refused, as for a missing file. */
  VITRIFY_OUT_OF_MEMORY = 4,      /* The system would give no more. */
  VITRIFY_INDEX_OUT_OF_RANGE = 5, /* An index that the program read from a tensor. */
  VITRIFY_DIVISION_BY_ZERO = 6,   /* Of integers. */
  VITRIFY_UNSUPPORTED = 7,        /* The request is valid, but this release cannot serve it. */
  VITRIFY_INTERNAL_ERROR = 8,     /* A fault in Vitrify. */
  VITRIFY_DEVICE_ERROR = 9        /* The GPU or its driver is missing, too old, or has failed. */
};

/* A failure, with its code and its message. */
typedef struct vitrify_error vitrify_error;

/* What kind of failure it is. */
VITRIFY_API vitrify_code vitrify_error_code(const vitrify_error* error);
/* For people to read: its words may change. It lasts as long as the error. */
VITRIFY_API const char* vitrify_error_message(const vitrify_error* error);
/* Does nothing to NULL. */
VITRIFY_API void vitrify_error_free(vitrify_error* error);

/* Tensors --------------------------------------------------------------------------------------*/

/* The types of element. Later releases may add dtypes. */
typedef int32_t vitrify_dtype;
enum {
  VITRIFY_BOOL = 1, /* One byte. Any but zero is true. */
  VITRIFY_UINT8 = 2,
  VITRIFY_INT8 = 3,
  VITRIFY_INT16 = 4,
  VITRIFY_INT32 = 5,
  VITRIFY_INT64 = 6,
  VITRIFY_FLOAT16 = 7,
  VITRIFY_BFLOAT16 = 8,
  VITRIFY_FLOAT32 = 9,
  VITRIFY_FLOAT64 = 10
};

/* PyTorch's name, such as "float32", or NULL for a number that is no dtype. */
VITRIFY_API const char* vitrify_dtype_name(vitrify_dtype dtype);
/* The bytes in an element, or 0 for a number that is no dtype. */
VITRIFY_API size_t vitrify_dtype_size(vitrify_dtype dtype);

/* A tensor in the caller's memory. It is copied unless it is row-major and aligned for its
 * elements. A program on a GPU also takes that GPU's memory, which it copies unless it is row-major
 * and aligned to 16 bytes. This structure will never change. */
typedef struct vitrify_tensor {
  void* data; /* The element whose indices are all 0. It may be NULL if there is none. */
  vitrify_dtype dtype;
  int32_t rank;
  const int64_t* shape;        /* `rank` sizes. */
  const int64_t* byte_strides; /* `rank` distances of either sign, or NULL for row-major. */
} vitrify_tensor;

/* Options --------------------------------------------------------------------------------------*/

/* Start from VITRIFY_OPTIONS_INIT, or pass NULL for the defaults. Later releases may add members at
 * the end, and zero will be the default of each. */
typedef struct vitrify_options {
  uint32_t size; /* Of this structure, as the caller was compiled. */
  /* The most threads that compute, the caller's included. By default loading uses as many as the
   * process may, and later calls as many as loading was given. */
  int32_t threads;
  /* Where loading puts the program: "cpu", which is the default, "cuda", or such as "cuda:1". */
  const char* device;
  /* The cudaStream_t or CUstream of a call on a GPU, in that GPU's primary context. If all its
   * tensors are the GPU's and the program has no state, vitrify_run only queues the work there. */
  void* stream;
} vitrify_options;

#define VITRIFY_OPTIONS_INIT {sizeof(vitrify_options), 0, NULL, NULL}

/* Programs -------------------------------------------------------------------------------------*/

/* A loaded program: its machine code, its weights and its state. */
typedef struct vitrify_program vitrify_program;

/* Verifies a file, generates code for the device or takes it from the cache, and prepares the
 * weights. What becomes of the file afterwards does not affect the program. On an error
 * `*program` is NULL. */
VITRIFY_FALLIBLE vitrify_error* vitrify_load(const char* path, const vitrify_options* options,
                                             vitrify_program** program);

/* The same for the contents of a file, which are copied. */
VITRIFY_FALLIBLE vitrify_error* vitrify_load_bytes(const void* data, size_t size,
                                                   const vitrify_options* options,
                                                   vitrify_program** program);

/* No other thread may still be using it. Does nothing to NULL. */
VITRIFY_API void vitrify_program_free(vitrify_program* program);

/* An input or an output. It belongs to its program, and lasts as long. Later releases may add
 * members at the end. Each array has `rank` entries. */
typedef struct vitrify_port {
  const char* name;
  vitrify_dtype dtype;
  int32_t rank;
  const int64_t* min_shape;
  const int64_t* opt_shape;      /* The sizes for which the code is tuned. */
  const int64_t* max_shape;      /* INT64_MAX is no bound. */
  const char* const* dimensions; /* Each size as text, such as "3" or "2*batch". */
  int32_t is_written;            /* 1 for an input that each call overwrites, or else 0. */
} vitrify_port;

/* How many tensors a call takes, and gives. Weights and state are not among them. */
VITRIFY_API size_t vitrify_input_count(const vitrify_program* program);
VITRIFY_API size_t vitrify_output_count(const vitrify_program* program);
/* These describe one of them, or give NULL for a position past the last. */
VITRIFY_API const vitrify_port* vitrify_input(const vitrify_program* program, size_t position);
VITRIFY_API const vitrify_port* vitrify_output(const vitrify_program* program, size_t position);

/* Checks the inputs, and writes the shape that an output will have for them to `shape`, which has
 * room for that output's rank. It reads no element, so the inputs need no `data`. */
VITRIFY_FALLIBLE vitrify_error* vitrify_output_shape(const vitrify_program* program,
                                                     const vitrify_tensor* inputs,
                                                     size_t input_count, size_t position,
                                                     int64_t* shape);

/* Computes the outputs, into the caller's memory. An output may overlap an input, at the cost of a
 * copy, but an input that is written may overlap no other input. Calls of a program that has state
 * take turns. VITRIFY_INVALID_ARGUMENT comes before any write. After another error, the elements of
 * what the call writes are unspecified, state included. */
VITRIFY_FALLIBLE vitrify_error* vitrify_run(vitrify_program* program, const vitrify_tensor* inputs,
                                            size_t input_count, const vitrify_tensor* outputs,
                                            size_t output_count, const vitrify_options* options);

/* Copies new values for some weights or state, by their names in the model's state_dict. After an
 * error nothing has changed. A concurrent run sees all the new values or none. */
VITRIFY_FALLIBLE vitrify_error* vitrify_refit(vitrify_program* program, const char* const* names,
                                              const vitrify_tensor* tensors, size_t count,
                                              const vitrify_options* options);

/* Returns the buffers that calls update to what they were when loaded, or last refitted. */
VITRIFY_FALLIBLE vitrify_error* vitrify_reset_state(vitrify_program* program);

/* Later calls draw their random numbers as PyTorch on the CPU would after this seed. Without it,
 * each program and session starts from a seed of its own. */
VITRIFY_FALLIBLE vitrify_error* vitrify_seed(vitrify_program* program, uint64_t seed);

/* A file that the program carries, and in `*size` its length, or else NULL. It lasts as long as the
 * program. */
VITRIFY_API const void* vitrify_file(const vitrify_program* program, const char* name,
                                     size_t* size);

/* Entries and sessions -------------------------------------------------------------------------*/

/* How many ways there are to call it. A program that was just loaded calls the first. */
VITRIFY_API size_t vitrify_entry_count(const vitrify_program* program);
/* An entry's name, or NULL for a position past the last. */
VITRIFY_API const char* vitrify_entry_name(const vitrify_program* program, size_t position);

/* A program that calls another entry, on the same weights and the same state. Each is freed by
 * itself, in any order. */
VITRIFY_FALLIBLE vitrify_error* vitrify_entry(const vitrify_program* program, const char* name,
                                              vitrify_program** entry);

/* A program with the same code and weights, and with state and random numbers of its own. That
 * state starts as vitrify_reset_state leaves it. */
VITRIFY_FALLIBLE vitrify_error* vitrify_session(const vitrify_program* program,
                                                vitrify_program** session);

/* Tensors that the library allocates -----------------------------------------------------------*/

/* A list of tensors that owns their elements. The caller frees it. */
typedef struct vitrify_tensors vitrify_tensors;

/* How many it holds. */
VITRIFY_API size_t vitrify_tensors_count(const vitrify_tensors* tensors);
/* An array of that many, which are row-major and last as long as `tensors`. */
VITRIFY_API const vitrify_tensor* vitrify_tensors_data(const vitrify_tensors* tensors);
/* Does nothing to NULL. */
VITRIFY_API void vitrify_tensors_free(vitrify_tensors* tensors);

/* As vitrify_run, but it allocates the outputs, on the host. Only this serves a program whose
 * outputs have shapes that depend on data. */
VITRIFY_FALLIBLE vitrify_error* vitrify_call(vitrify_program* program, const vitrify_tensor* inputs,
                                             size_t input_count, const vitrify_options* options,
                                             vitrify_tensors** outputs);

/* The inputs that the program's tokenizers make of some UTF-8 texts, in the order of its inputs.
 * `names[i]` says which of the program's texts `texts[i]` is; NULL, also for the whole array, means
 * the first. The texts of one name are a batch. */
VITRIFY_FALLIBLE vitrify_error* vitrify_tokenize(const vitrify_program* program,
                                                 const char* const* names, const char* const* texts,
                                                 size_t count, vitrify_tensors** inputs);

/* Generating text ------------------------------------------------------------------------------*/

/* Start from VITRIFY_REQUEST_INIT, in which a negative number leaves the choice to the program.
 * Later releases may add members at the end, and zero will be the default of each. */
typedef struct vitrify_request {
  uint32_t size;   /* Of this structure, as the caller was compiled. */
  int32_t is_chat; /* 1 if each prompt is a user's message to a model that chats. */
  const char* const* prompts;
  size_t prompt_count;
  const vitrify_tensor* samples; /* In place of prompts: a row of float32 for each recording. */
  const char* language;          /* Of speech, such as "en". With NULL the model decides. */
  const char* const* stops;      /* A row ends before the first of these that it writes. */
  size_t stop_count;
  int64_t max_tokens;
  int64_t seed;
  double temperature; /* With 0, the likeliest token is taken. */
  int64_t top_k;
  double top_p;
  double repetition_penalty;
} vitrify_request;

#define VITRIFY_REQUEST_INIT \
  {sizeof(vitrify_request), 0, NULL, 0, NULL, NULL, NULL, 0, -1, -1, -1, -1, -1, -1}

/* The values of a piece's `end`. Later releases may add reasons. */
enum {
  VITRIFY_GOES_ON = 0,
  VITRIFY_ENDS_AT_TOKEN = 1, /* The model has finished. */
  VITRIFY_ENDS_AT_STOP = 2,
  VITRIFY_ENDS_AT_LENGTH = 3 /* That of max_tokens, or of the model's context. */
};

/* One token of one row. Later releases may add members at the end. */
typedef struct vitrify_piece {
  int64_t row;
  int64_t token;
  /* What it adds to the row's text, in whole characters, and so perhaps nothing yet. A zero
   * follows. */
  const char* text;
  size_t text_size;
  int32_t end;
} vitrify_piece;

/* One request that is being answered. The caller frees it. */
typedef struct vitrify_generation vitrify_generation;

/* Starts to answer a request, with a KV cache of its own. It may outlive the program. */
VITRIFY_FALLIBLE vitrify_error* vitrify_generate(const vitrify_program* program,
                                                 const vitrify_request* request,
                                                 const vitrify_options* options,
                                                 vitrify_generation** generation);

/* Computes the next piece, which lasts until the next call, or gives NULL once every row has ended.
 * One thread at a time may use a generation. */
VITRIFY_FALLIBLE vitrify_error* vitrify_next_piece(vitrify_generation* generation,
                                                   const vitrify_piece** piece);

/* It need not have ended. Does nothing to NULL. */
VITRIFY_API void vitrify_generation_free(vitrify_generation* generation);

/* NOLINTEND(modernize-use-using) */

#ifdef __cplusplus
}
#endif

#endif
