#pragma once

#include "cuda/emit/templates.h"

namespace vitrify::cuda {

/// Stages of shared memory, which the copy engine fills in turn. Each has a barrier that says when
/// it is full, and one that says when its readers are done.
class Ring {
 public:
  /// One filling of a stage. Both are int32s.
  struct Use {
    codegen::Value stage;
    codegen::Value parity;  ///< Of its lap.
  };

  /// It takes the start of shared memory, and has `other_barriers` for the caller. All but those of
  /// full stages wait for `readers` warps. Every thread must come here.
  Ring(Builder& builder, const ScheduledKernel& kernel, int stage_bytes, int readers,
       int other_barriers = 0);

  /// The n-th, counting from 0.
  Use use(const codegen::Value& n) const;
  Use next(const Use& use) const;

  codegen::Value start_of(const Use& use) const;
  codegen::Value other_barrier(const codegen::Value& number) const;

  // For the one lane that copies.

  void wait_until_free(const Use& use) const;
  /// Says how many bytes will fill the stage.
  void announce(const Use& use, const codegen::Value& bytes) const;
  /// Starts a copy to `offset` bytes into the stage. `box` knows the variables of the map.
  void copy(const Use& use, int offset, int map, BodyEmitter box) const;

  // For whole warps that read.

  void wait(const Use& use) const;
  void release(const Use& use) const;

 private:
  codegen::Value barrier(const codegen::Value& number) const;

  Builder& builder_;
  int stages_;
  int stage_bytes_;
  codegen::Value start_;
};

}  // namespace vitrify::cuda
