// libvitrify for C++17. It is all inline over vitrify.h, which gives each contract in full, so it
// works with any compiler and standard library.
#ifndef VITRIFY_VITRIFY_HPP
#define VITRIFY_VITRIFY_HPP

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "vitrify.h"

namespace vitrify {
inline namespace v1 {

using Shape = std::vector<int64_t>;

/// What every failure throws, with the code and the message of its `vitrify_error`.
class Error : public std::runtime_error {
 public:
  Error(vitrify_code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  vitrify_code code() const noexcept { return code_; }

 private:
  vitrify_code code_;
};

namespace detail {

inline void check(vitrify_error* error) {
  const std::unique_ptr<vitrify_error, void (*)(vitrify_error*)> owner(error, vitrify_error_free);
  if (error != nullptr) throw Error(vitrify_error_code(error), vitrify_error_message(error));
}

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(VITRIFY_INVALID_ARGUMENT, message);
}

template <typename T>
constexpr vitrify_dtype dtype_of() {
  using Element = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Element, bool>) {
    return VITRIFY_BOOL;
  } else if constexpr (std::is_same_v<Element, uint8_t>) {
    return VITRIFY_UINT8;
  } else if constexpr (std::is_same_v<Element, float>) {
    return VITRIFY_FLOAT32;
  } else if constexpr (std::is_same_v<Element, double>) {
    return VITRIFY_FLOAT64;
  } else {
    static_assert(std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) <= 8,
                  "no dtype has this C++ type");
    return sizeof(T) == 1   ? VITRIFY_INT8
           : sizeof(T) == 2 ? VITRIFY_INT16
           : sizeof(T) == 4 ? VITRIFY_INT32
                            : VITRIFY_INT64;
  }
}

}  // namespace detail

/// Elements in the caller's memory, or in its own. Copies share them.
class Tensor {
 public:
  /// Refers to the caller's elements, which are row-major unless there are strides. If they are
  /// `const`, nothing will write to them.
  template <typename T>
  Tensor(T* data, Shape shape, Shape byte_strides = {})
      : Tensor(detail::dtype_of<T>(), data, std::move(shape), std::move(byte_strides)) {}

  /// The same for any dtype, as the 16-bit floats have no C++ type.
  template <typename T>
  Tensor(vitrify_dtype dtype, T* data, Shape shape, Shape byte_strides = {})
      : data_(const_cast<std::remove_const_t<T>*>(data)),
        is_const_(std::is_const_v<T>),
        dtype_(dtype),
        shape_(std::move(shape)),
        byte_strides_(std::move(byte_strides)) {
    detail::require(byte_strides_.empty() || byte_strides_.size() == shape_.size(),
                    "a tensor needs a stride for each axis, or none");
  }

  /// A row-major tensor that owns its elements, which are not initialised.
  static Tensor allocate(vitrify_dtype dtype, Shape shape) {
    const size_t width = vitrify_dtype_size(dtype);
    detail::require(width != 0, "a tensor has an unknown dtype");
    constexpr std::align_val_t cache_line{64};
    const std::shared_ptr<void> memory(::operator new(product(width, shape), cache_line),
                                       [=](void* data) { ::operator delete(data, cache_line); });
    Tensor tensor(dtype, memory.get(), std::move(shape));
    tensor.owner_ = memory;
    return tensor;
  }

  vitrify_dtype dtype() const noexcept { return dtype_; }
  const Shape& shape() const noexcept { return shape_; }
  /// Empty if it is row-major.
  const Shape& byte_strides() const noexcept { return byte_strides_; }
  /// How many elements it has.
  size_t size() const { return product(1, shape_); }

  /// The first element. `T` is the dtype's C++ type or `void`, and `const` if the elements are.
  template <typename T>
  T* data() const {
    if constexpr (!std::is_void_v<T>) {
      detail::require(detail::dtype_of<T>() == dtype_, "the tensor has another dtype");
    }
    detail::require(std::is_const_v<T> || !is_const_, "the tensor's elements are const");
    return static_cast<T*>(data_);
  }

 private:
  friend class Program;

  static size_t product(size_t result, const Shape& shape) {
    for (const int64_t size : shape) {
      detail::require(size >= 0, "a tensor has a negative size");
      if (size == 0) result = 0;
    }
    for (const int64_t size : shape) {
      const auto factor = static_cast<size_t>(size);
      detail::require(result == 0 || factor <= PTRDIFF_MAX / result, "a tensor is too large");
      result *= factor;
    }
    return result;
  }

  vitrify_tensor view() const {
    return {data_, dtype_, static_cast<int32_t>(shape_.size()), shape_.data(),
            byte_strides_.empty() ? nullptr : byte_strides_.data()};
  }

  std::shared_ptr<void> owner_;
  void* data_;
  bool is_const_;
  vitrify_dtype dtype_;
  Shape shape_;
  Shape byte_strides_;
};

/// As `vitrify_port`.
struct Port {
  std::string name;
  vitrify_dtype dtype;
  Shape min_shape;
  Shape opt_shape;
  Shape max_shape;
  std::vector<std::string> dimensions;
  bool is_written;
};

/// As `vitrify_options`.
struct Options {
  int threads = 0;
  std::string device = "cpu";
  void* stream = nullptr;
};

/// A loaded program. Any number of threads may use it at once. Failures throw `Error`.
class Program {
 public:
  /// Verifies a file, generates code for this processor, and prepares the weights.
  static Program load(const std::string& path, const Options& options = {}) {
    const vitrify_options converted = convert(options);
    vitrify_program* handle = nullptr;
    detail::check(vitrify_load(path.c_str(), &converted, &handle));
    return Program(handle);
  }

  /// The same for the contents of a file, which are copied.
  static Program load_bytes(const void* data, size_t size, const Options& options = {}) {
    const vitrify_options converted = convert(options);
    vitrify_program* handle = nullptr;
    detail::check(vitrify_load_bytes(data, size, &converted, &handle));
    return Program(handle);
  }

  const std::vector<Port>& inputs() const noexcept { return inputs_; }
  const std::vector<Port>& outputs() const noexcept { return outputs_; }

  /// Checks the inputs, and reads none of their elements.
  std::vector<Shape> output_shapes(const std::vector<Tensor>& inputs) const {
    const std::vector<vitrify_tensor> given = views(inputs);
    std::vector<Shape> shapes;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Shape& shape = shapes.emplace_back(outputs_[i].dimensions.size());
      detail::check(vitrify_output_shape(get(), given.data(), given.size(), i, shape.data()));
    }
    return shapes;
  }

  /// Gives outputs that own their elements.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const Options& options = {}) const {
    require_writable_inputs(inputs);
    const vitrify_options converted = convert(options);
    vitrify_tensors* outputs = nullptr;
    detail::check(vitrify_call(get(), views(inputs).data(), inputs.size(), &converted, &outputs));
    return adopt(outputs);
  }

  /// Writes the outputs to the caller's tensors, as `vitrify_run` does.
  void run_into(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                const Options& options = {}) const {
    require_writable_inputs(inputs);
    for (size_t i = 0; i < outputs.size() && i < outputs_.size(); ++i) {
      require_writable(outputs[i], outputs_[i]);
    }
    const vitrify_options converted = convert(options);
    detail::check(vitrify_run(get(), views(inputs).data(), inputs.size(), views(outputs).data(),
                              outputs.size(), &converted));
  }

  /// Copies new values for some weights or state, by their names in the model's state_dict.
  void refit(const std::map<std::string, Tensor>& tensors, const Options& options = {}) {
    std::vector<const char*> names;
    std::vector<vitrify_tensor> given;
    for (const auto& [name, tensor] : tensors) {
      names.push_back(name.c_str());
      given.push_back(tensor.view());
    }
    const vitrify_options converted = convert(options);
    detail::check(vitrify_refit(get(), names.data(), given.data(), given.size(), &converted));
  }

  /// Returns the state to what it was when loaded, or last refitted.
  void reset_state() { detail::check(vitrify_reset_state(get())); }

  /// Later calls draw their random numbers as PyTorch on the CPU would after this seed.
  void seed(uint64_t seed) { detail::check(vitrify_seed(get(), seed)); }

  std::vector<std::string> entries() const {
    std::vector<std::string> names;
    while (const char* name = vitrify_entry_name(get(), names.size())) names.emplace_back(name);
    return names;
  }

  /// A program that calls another of `entries`, on the same weights and the same state.
  Program entry(const std::string& name) const {
    vitrify_program* handle = nullptr;
    detail::check(vitrify_entry(get(), name.c_str(), &handle));
    return Program(handle);
  }

  /// A program with the same code and weights, and with state and random numbers of its own.
  Program session() const {
    vitrify_program* handle = nullptr;
    detail::check(vitrify_session(get(), &handle));
    return Program(handle);
  }

  /// The inputs for a batch of the program's first text.
  std::vector<Tensor> tokenize(const std::vector<std::string>& texts) const {
    std::vector<const char*> pointers;
    pointers.reserve(texts.size());
    for (const std::string& text : texts) pointers.push_back(text.c_str());
    vitrify_tensors* inputs = nullptr;
    detail::check(vitrify_tokenize(get(), nullptr, pointers.data(), pointers.size(), &inputs));
    return adopt(inputs);
  }

  /// Calls `take` with each `vitrify_piece` as it comes, for as long as that returns true.
  template <typename Take>
  void generate(const vitrify_request& request, Take take, const Options& options = {}) const {
    const vitrify_options converted = convert(options);
    vitrify_generation* handle = nullptr;
    detail::check(vitrify_generate(get(), &request, &converted, &handle));
    const std::unique_ptr<vitrify_generation, void (*)(vitrify_generation*)> owner(
        handle, vitrify_generation_free);
    const vitrify_piece* piece = nullptr;
    do {
      detail::check(vitrify_next_piece(handle, &piece));
    } while (piece != nullptr && take(*piece));
  }

  /// The handle, for the C functions. This object still owns it.
  vitrify_program* get() const noexcept { return handle_.get(); }

 private:
  explicit Program(vitrify_program* handle) : handle_(handle, vitrify_program_free) {
    for (size_t i = 0; i < vitrify_input_count(handle); ++i) {
      inputs_.push_back(convert(*vitrify_input(handle, i)));
    }
    for (size_t i = 0; i < vitrify_output_count(handle); ++i) {
      outputs_.push_back(convert(*vitrify_output(handle, i)));
    }
  }

  static vitrify_options convert(const Options& options) {
    vitrify_options converted = VITRIFY_OPTIONS_INIT;
    converted.threads = options.threads;
    converted.device = options.device.c_str();
    converted.stream = options.stream;
    return converted;
  }

  static Port convert(const vitrify_port& port) {
    return {port.name,
            port.dtype,
            {port.min_shape, port.min_shape + port.rank},
            {port.opt_shape, port.opt_shape + port.rank},
            {port.max_shape, port.max_shape + port.rank},
            {port.dimensions, port.dimensions + port.rank},
            port.is_written != 0};
  }

  static std::vector<vitrify_tensor> views(const std::vector<Tensor>& tensors) {
    std::vector<vitrify_tensor> result;
    result.reserve(tensors.size());
    for (const Tensor& tensor : tensors) result.push_back(tensor.view());
    return result;
  }

  static std::vector<Tensor> adopt(vitrify_tensors* handle) {
    const std::shared_ptr<vitrify_tensors> owner(handle, vitrify_tensors_free);
    std::vector<Tensor> tensors;
    while (tensors.size() < vitrify_tensors_count(handle)) {
      const vitrify_tensor& each = vitrify_tensors_data(handle)[tensors.size()];
      tensors.emplace_back(each.dtype, each.data, Shape(each.shape, each.shape + each.rank))
          .owner_ = owner;
    }
    return tensors;
  }

  void require_writable_inputs(const std::vector<Tensor>& inputs) const {
    for (size_t i = 0; i < inputs.size() && i < inputs_.size(); ++i) {
      if (inputs_[i].is_written) require_writable(inputs[i], inputs_[i]);
    }
  }

  static void require_writable(const Tensor& tensor, const Port& port) {
    if (!tensor.is_const_) return;
    throw Error(VITRIFY_INVALID_ARGUMENT,
                "the program writes to '" + port.name + "', whose elements are const");
  }

  std::unique_ptr<vitrify_program, void (*)(vitrify_program*)> handle_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
};

}  // namespace v1
}  // namespace vitrify

#endif
