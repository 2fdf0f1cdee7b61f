#include "apps/generation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/interruption.h"
#include "base/text.h"

namespace vitrify::apps {
namespace {

/// A long prompt is read in parts, which bounds the memory of a call.
constexpr int64_t most_positions_at_once = 1024;

bool has_entry(const deploy::Model& model, std::string_view name) {
  return std::ranges::count(model.entries(), name, &file::Entry::name) > 0;
}

bool takes_sound(const deploy::Model& model) {
  return has_entry(model, "encode") &&
         std::ranges::count(model.signature(model.find_entry("encode")).inputs(), "samples",
                            &deploy::Port::name) > 0;
}

Sampling sampling_for(Sampling sampling, const Request& request) {
  // Who narrows the choice means to sample.
  if (sampling.temperature == 0 && (request.top_k || request.top_p)) sampling.temperature = 1;
  sampling.temperature = request.temperature.value_or(sampling.temperature);
  sampling.top_k = request.top_k.value_or(sampling.top_k);
  sampling.top_p = request.top_p.value_or(sampling.top_p);
  sampling.repetition_penalty = request.repetition_penalty.value_or(sampling.repetition_penalty);
  sampling.check();
  return sampling;
}

/// The positions from `begin` to `end` of what lies by position and then by row, row by row.
file::Array by_rows(const std::vector<int64_t>& all, int64_t rows, int64_t begin, int64_t end) {
  std::vector<int64_t> elements;
  elements.reserve(rows * (end - begin));
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t position = begin; position < end; ++position)
      elements.push_back(all[position * rows + row]);
  }
  return as_matrix(elements, rows);
}

std::span<float> row_of(const file::Array& logits, int64_t row) {
  return {static_cast<float*>(logits.view().data) + row * logits.shape[1],
          static_cast<size_t>(logits.shape[1])};
}

/// How much of a text cannot be the start of a stop.
size_t settled_length(std::string_view text, const std::vector<std::string>& stops) {
  size_t held = 0;
  for (const std::string_view stop : stops) {
    for (size_t length = stop.size() - 1; length > held; --length) {
      if (text.ends_with(stop.substr(0, length))) held = length;
    }
  }
  return text.size() - held;
}

}  // namespace

Generation::Generation(deploy::Model& model, const Application& application, const Request& request)
    : model_(model),
      config_(application.generation()),
      sampling_(sampling_for(config_.sampling, request)),
      stop_(request.stop),
      threads_(request.threads),
      max_tokens_(request.max_tokens.value_or(config_.max_tokens)),
      random_(request.seed ? *request.seed : std::random_device()()) {
  require(max_tokens_ > 0, "max_tokens is {}, and must be 1 or more", max_tokens_);
  require(std::ranges::count(stop_, "") == 0, "a text to stop at is empty");
  const bool listens = takes_sound(model);
  require(listens ? request.samples && request.prompts.empty()
                  : !request.samples && !request.prompts.empty(),
          "the program takes {}",
          listens ? "samples of sound, and no prompt" : "one prompt or more, and no sound");
  require(!request.is_chat || config_.chat, "the model has no template for chatting");
  require(!request.language || config_.languages.contains(*request.language),
          "the model has no language '{}': it has {}", request.language.value_or(""),
          config_.languages.empty()
              ? "none to choose"
              : join(config_.languages, ", ", [](const auto& each) { return each.first; }));

  if (has_entry(model, "encode")) {
    encode(request);
    allocate_cache(std::ssize(config_.start));
    start_decoder(request.language);
    return;
  }
  const text::Batch batch = read_prompts(request, /*pads_on_the_left=*/true);
  allocate_cache(batch.length);
  for (int64_t position = 0; position < batch.length; ++position) {
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      tokens_.push_back(batch.tokens[row * batch.length + position]);
      mask_.push_back(batch.mask[row * batch.length + position]);
      if (mask_.back() != 0) rows_[row].tokens.push_back(tokens_.back());
    }
  }
}

text::Batch Generation::read_prompts(const Request& request, bool pads_on_the_left) {
  std::vector<std::vector<int64_t>> all;
  for (const std::string& prompt : request.prompts) {
    all.push_back(request.is_chat ? config_.tokenizer->encode(config_.chat.value().first + prompt +
                                                                  config_.chat.value().second,
                                                              /*is_framed=*/false)
                                  : config_.tokenizer->encode(prompt));
    require(!all.back().empty(), "a prompt is empty");
  }
  rows_.resize(all.size());
  return text::pad(all, config_.filler, pads_on_the_left);
}

void Generation::encode(const Request& request) {
  if (request.samples) {
    require(request.samples->data != nullptr, "there are no samples");
    file::Array samples = file::Array::copy(*request.samples);
    if (samples.shape.size() == 1) samples.shape.insert(samples.shape.begin(), 1);
    require(samples.shape.size() == 2 && samples.shape[0] > 0,
            "the samples are {}, and must be a vector, or a row for each recording",
            file::describe(samples.dtype, request.samples->shape));
    rows_.resize(samples.shape[0]);
    tensors_["samples"] = std::move(samples);
  } else {
    const text::Batch batch = read_prompts(request, /*pads_on_the_left=*/false);
    require(batch.length <= config_.context,
            "a prompt has {} tokens, and the model reads at most {}", batch.length,
            config_.context);
    tensors_["tokens"] = as_matrix(batch.tokens, std::ssize(rows_));
    tensors_["mask"] = as_matrix(batch.mask, std::ssize(rows_));
  }
  const size_t entry = model_.find_entry("encode");
  for (size_t i = 0; file::Array & output : call({.entry = entry, .keeps_outputs_there = true})) {
    tensors_[model_.signature(entry).outputs()[i++].name] = std::move(output);
  }
}

void Generation::allocate_cache(int64_t length) {
  const int64_t context = config_.context;
  require(length > 0 && length < context,
          "a prompt has {} tokens, and the model holds {} with its answer", length, context);
  max_tokens_ = std::min(max_tokens_, context - length);
  for (const deploy::Port& port : model_.signature(model_.find_entry("prompt")).inputs()) {
    if (!port.is_written) continue;
    Integers shape = port.opt_shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (port.dimensions[axis] == "batch") shape[axis] = std::ssize(rows_);
      if (port.dimensions[axis] == "capacity")
        shape[axis] = std::max(length + max_tokens_, port.min_shape[axis]);
    }
    tensors_[port.name] = model_.site().allocate(port.type.dtype, shape);
  }
}

void Generation::start_decoder(const std::optional<std::string>& language) {
  for (const std::optional<int64_t>& token : config_.start) {
    if (token || language) {
      append(std::vector(rows_.size(), token ? *token : config_.languages.at(language.value())));
      continue;
    }
    const file::Array logits = read_on();
    std::vector<int64_t> column;
    while (column.size() < rows_.size()) {
      const std::span<const float> scores = row_of(logits, std::ssize(column));
      const auto score = [&](const auto& each) {
        return each.second < std::ssize(scores) ? scores[each.second] : -INFINITY;
      };
      column.push_back(std::ranges::max_element(config_.languages, {}, score)->second);
    }
    append(column);
  }
}

void Generation::append(const std::vector<int64_t>& column) {
  tokens_.insert(tokens_.end(), column.begin(), column.end());
  mask_.resize(tokens_.size(), 1);
  for (size_t row = 0; row < rows_.size(); ++row) rows_[row].tokens.push_back(column[row]);
}

std::vector<file::Array> Generation::call(deploy::CallOptions options) {
  const size_t entry = options.entry;
  options.threads = threads_;
  std::vector<file::View> inputs;
  for (const deploy::Port& port : model_.signature(entry).inputs()) {
    const auto found = tensors_.find(port.name);
    require(found != tensors_.end(), "nothing gives the input '{}' of '{}'", port.name,
            model_.entries()[entry].name);
    inputs.push_back(found->second.view());
  }
  return model_.call(inputs, options);
}

file::Array Generation::read_on(std::vector<runtime::StepTime>* times) {
  const int64_t rows = std::ssize(rows_);
  std::vector<file::Array> outputs;
  for (const int64_t length = std::ssize(tokens_) / rows; positions_read_ < length;) {
    allow_interruption();
    const int64_t end = std::min(length, positions_read_ + most_positions_at_once);
    tensors_["tokens"] = by_rows(tokens_, rows, positions_read_, end);
    tensors_["mask"] = by_rows(mask_, rows, 0, end);
    std::string_view entry = "prompt";
    if (end - positions_read_ == 1 && has_entry(model_, "step")) entry = "step";
    if (entry == "step" && rows == 1 && has_entry(model_, "single_step")) entry = "single_step";
    outputs = call({.entry = model_.find_entry(entry), .times = times});
    positions_read_ = end;
  }
  require(outputs.size() == 1 && outputs[0].dtype == DType::F32 && outputs[0].shape.size() == 2 &&
              outputs[0].shape[0] == rows && outputs[0].shape[1] > 0,
          "the decoder must give one output: a row of float32 scores for each prompt");
  return outputs[0];
}

std::vector<Piece> Generation::next(std::vector<runtime::StepTime>* times) {
  if (std::ranges::all_of(rows_, &Row::has_ended)) return {};
  const file::Array logits = read_on(times);
  std::vector<int64_t> column;
  for (const Row& row : rows_) {
    column.push_back(row.has_ended ? config_.filler
                                   : sampling_.pick(row_of(logits, std::ssize(column)), row.tokens,
                                                    row.written == 0, random_));
  }
  append(column);
  std::vector<Piece> pieces;
  for (int64_t row = 0; row < std::ssize(rows_); ++row) {
    if (!rows_[row].has_ended) pieces.push_back(finish_token(row, column[row]));
  }
  return pieces;
}

Piece Generation::finish_token(int64_t number, int64_t token) {
  Row& row = rows_[number];
  Piece piece{number, token};
  if (std::cmp_equal(++row.written, max_tokens_)) piece.end = Piece::End::Length;
  if (std::ranges::count(config_.ends, token) > 0) piece.end = Piece::End::Token;
  std::string text = row.held + row.decoder.add(*config_.tokenizer, row.tokens);
  size_t stop = std::string::npos;
  for (const std::string& each : stop_) stop = std::min(stop, text.find(each));
  if (stop != std::string::npos) {
    text.resize(stop);
    piece.end = Piece::End::Stop;
  }
  row.has_ended = piece.end != Piece::End::None;
  if (!row.has_ended && !row.decoder.is_whole()) return piece;
  piece.text = text.substr(0, row.has_ended ? text.size() : settled_length(text, stop_));
  row.held = text.substr(piece.text.size());
  return piece;
}

}  // namespace vitrify::apps
