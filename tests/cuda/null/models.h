// Which GPUs there are, as the environment's variables say.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int MOST_DEVICES = 8;

struct Model {
  const char* name;
  int major, processors, memory_mb, l2_mb, shared_kb, clock_khz, memory_clock_khz;
};
constexpr Model MODELS[] = {{"A100", 8, 108, 40960, 40, 164, 1410000, 1215000},
                            {"H100", 9, 132, 81920, 50, 228, 1980000, 2619000}};

const Model& model_named(const char* name) {
  for (const Model& each : MODELS)
    if (!name || !strcmp(name, each.name)) return each;
  fprintf(stderr, "NULLCUDA_GPU must be A100 or H100, not %s\n", name);
  _Exit(1);
}
const Model& model() {
  static const Model& it = model_named(getenv("NULLCUDA_GPU"));
  return it;
}
long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}
int device_count() {
  static int n = std::min<long>(setting("NULLCUDA_DEVICES", 2), MOST_DEVICES);
  return n;
}
size_t capacity() {
  static size_t n = size_t(setting("NULLCUDA_MEMORY_MB", model().memory_mb)) << 20;
  return n;
}
bool is_guarded() {
  static bool it = setting("NULLCUDA_GUARD", 1);
  return it;
}

}  // namespace
