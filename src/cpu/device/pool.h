#pragma once

#include <functional>

namespace vitrify::cpu {

/// Does what `parallel` promises, on threads of Vitrify's own. It does not wait for one that has
/// yet to wake, so it loses little when cores are short. An idle thread sleeps.
void run_on_pool(int threads, const std::function<void(int thread)>& work);

}  // namespace vitrify::cpu
