// An extension of the usual kind: it reads pointers, keeps state, and defines an operator.
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

namespace {

float factor = 1;
int calls = 0;
at::Tensor kept;

enum class Mode { kOnce, kTwice };

struct Refused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

at::Tensor scale_into(const at::Tensor& x, const at::Tensor& out, Mode mode) {
  if (!x.is_contiguous()) {
    throw Refused("not contiguous");
  }
  ++calls;
  for (int64_t i = 0; i < x.numel(); ++i) {
    out.data_ptr<float>()[i] = x.data_ptr<float>()[i] * factor * (mode == Mode::kTwice ? 2 : 1);
  }
  return out;
}

at::Tensor cube(const at::Tensor& x) { return x.mul(x).mul(x); }

struct Total {
  float value = 0;
  void add(const at::Tensor& x) { value += *x.data_ptr<float>(); }
};

}  // namespace

TORCH_LIBRARY(scaling, library) { library.def("cube", cube); }

PYBIND11_MODULE(scaling_cuda, module) {
  namespace py = pybind11;
  py::enum_<Mode>(module, "Mode").value("once", Mode::kOnce).value("twice", Mode::kTwice);
  py::register_exception<Refused>(module, "Refused");
  py::class_<Total>(module, "Total")
      .def(py::init())
      .def("add", &Total::add)
      .def_readonly("value", &Total::value);
  module.attr("WIDTH") = 4;
  module.def("scale_into", scale_into).def("cube", cube);
  module.def("keep", [](const at::Tensor& x) { kept = x; });
  module.def("set_factor", [](float value) { factor = value; }).def("calls", [] { return calls; });
}
