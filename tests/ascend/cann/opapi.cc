// A stand-in for CANN's operators. They compute on the host, and refuse what CANN's documentation
// rules out on a 910B.
#include <cmath>

#include "operators.h"
#include "runtime.h"

#define REQUIRE(...) \
  if (!(__VA_ARGS__)) return fail(no_tiling, "needs " #__VA_ARGS__)

// Defines both phases. The body ends with COMPUTE(name, inputs, output, element).
#define OPERATOR(name, ...)                                                                 \
  aclnnStatus name(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream) { \
    return run(workspace, bytes, executor);                                                 \
  }                                                                                         \
  aclnnStatus name##GetWorkspaceSize(__VA_ARGS__, uint64_t* bytes, aclOpExecutor** executor)
#define COMPUTE(...) return prepare(__VA_ARGS__, bytes, executor)

namespace {

using Tensor = const aclTensor*;

double silu(double x) { return x / (1 + std::exp(-x)); }

double product(Tensor left, Tensor right, int64_t index) {
  const int64_t depth = right->shape[0], columns = right->shape[1];
  double sum = 0;
  for (int64_t k = 0; k < depth; ++k) {
    sum += (*left)[index / columns * depth + k] * (*right)[k * columns + index % columns];
  }
  return sum;
}

aclnnStatus check_product(Tensor left, Tensor right, Tensor out, int8_t cube_math) {
  REQUIRE(left->shape.size() == 2 && right->shape.size() == 2);
  REQUIRE(left->shape[1] == right->shape[0]);
  REQUIRE(out->shape == Sizes{left->shape[0], right->shape[1]});
  REQUIRE(cube_math == 0);  // Any other lowers the precision.
  return 0;
}

aclnnStatus rotary(const char* name, Tensor x, Tensor cos, Tensor sin, int64_t mode, Tensor matrix,
                   Tensor out, uint64_t* bytes, aclOpExecutor** executor) {
  REQUIRE(x->shape.size() == 4 && cos->shape.size() == 4 && cos->shape == sin->shape);
  REQUIRE(out->shape == x->shape && out->contiguous());
  const int64_t batch = x->shape[0], width = x->shape[3];
  REQUIRE(cos->shape[3] == width && width % 2 == 0 && width < 896);
  REQUIRE(cos->shape[0] == 1 || (cos->shape[0] == batch && mode == 0));
  const bool heads_last = cos->shape[1] == x->shape[1] && cos->shape[2] == 1;
  REQUIRE(heads_last || (cos->shape[1] == 1 && cos->shape[2] == x->shape[2]));
  const int64_t heads = x->shape[heads_last ? 2 : 1];
  REQUIRE(mode == 0 ? batch < 1000 && heads < 1000 : mode == 1 && batch * heads < 1000);
  if (mode == 0 && !heads_last) {
    const bool whole_blocks = width / 2 % (x->dtype == ACL_FLOAT ? 8 : 16) == 0;
    REQUIRE(whole_blocks ? batch * heads <= 8 * x->shape[2] : width >= 80);
  }
  REQUIRE(!matrix || (matrix->shape == Sizes{width, width} && matrix->contiguous()));

  const auto turned = [=](int64_t i) {
    if (matrix) return product(x, matrix, i);
    const int64_t step = mode == 0 ? width / 2 : 1;
    return i / step % 2 ? (*x)[i - step] : -(*x)[i + step];
  };
  COMPUTE(name, {x, cos, sin}, out,
          [=, c = cos->expand(x->shape), s = sin->expand(x->shape)](int64_t i) {
            return (*x)[i] * c[i] + turned(i) * s[i];
          });
}

}  // namespace

OPERATOR(aclnnAdd, Tensor self, Tensor other, const aclScalar* alpha, aclTensor* out) {
  COMPUTE("Add", {self, other}, out, [=, term = other->expand(out->shape)](int64_t i) {
    return (*self)[i] + alpha->values[0] * term[i];
  });
}

OPERATOR(aclnnInplaceAdd, Tensor self, Tensor other, const aclScalar* alpha) {
  return aclnnAddGetWorkspaceSize(self, other, alpha, const_cast<aclTensor*>(self), bytes,
                                  executor);
}

OPERATOR(aclnnInplaceMul, aclTensor* self, Tensor other) {
  REQUIRE(self->shape == other->shape);
  COMPUTE("Mul", {self, other}, self, [=](int64_t i) { return (*self)[i] * (*other)[i]; });
}

OPERATOR(aclnnInplaceMuls, aclTensor* self, const aclScalar* other) {
  COMPUTE("Muls", {self}, self, [=](int64_t i) { return (*self)[i] * other->values[0]; });
}

OPERATOR(aclnnSilu, Tensor self, aclTensor* out) {
  REQUIRE(self->shape == out->shape);
  COMPUTE("Silu", {self}, out, [=](int64_t i) { return silu((*self)[i]); });
}

OPERATOR(aclnnRelu, Tensor self, Tensor out) {
  REQUIRE(self->shape == out->shape);
  COMPUTE("Relu", {self}, out, [=](int64_t i) { return (*self)[i] < 0 ? 0 : (*self)[i]; });
}

OPERATOR(aclnnGeluV2, Tensor x, int64_t approximate, aclTensor* y) {
  REQUIRE(x->shape == y->shape);
  COMPUTE("Gelu", {x}, y, [=](int64_t i) {
    const double at = (*x)[i], bent = std::sqrt(2 / M_PI) * (at + 0.044715 * at * at * at);
    return at / 2 * (1 + (approximate == 1 ? std::tanh(bent) : std::erf(at * M_SQRT1_2)));
  });
}

OPERATOR(aclnnSwiGlu, Tensor x, int64_t dim, Tensor out) {
  const int64_t width = out->shape.back();
  REQUIRE(dim == -1 && x->shape.back() == 2 * width && x->count == 2 * out->count);
  REQUIRE(x->contiguous() && out->contiguous());
  COMPUTE("SwiGlu", {x}, out, [=](int64_t i) {
    const int64_t first = i + i / width * width;
    return silu((*x)[first]) * (*x)[first + width];
  });
}

OPERATOR(aclnnRmsNorm, Tensor x, Tensor gamma, double epsilon, Tensor y, Tensor rstd) {
  Sizes reduced = x->shape;
  const int64_t width = std::exchange(reduced.back(), 1);
  REQUIRE(width > 0 && gamma->shape == Sizes{width} && y->shape == x->shape && y->contiguous());
  REQUIRE(rstd && rstd->shape == reduced && rstd->dtype == ACL_FLOAT && rstd->contiguous());
  COMPUTE("RmsNorm", {x, gamma}, y, [=](int64_t i) {
    if (i % width == 0) {
      double squares = 0;
      for (int64_t k = i; k < i + width; ++k) squares += (*x)[k] * (*x)[k];
      rstd->set(i / width, 1 / std::sqrt(squares / width + epsilon));
    }
    return (*x)[i] * (*rstd)[i / width] * (*gamma)[i % width];
  });
}

OPERATOR(aclnnMm, Tensor self, Tensor mat2, aclTensor* out, int8_t cube_math) {
  if (const aclnnStatus status = check_product(self, mat2, out, cube_math)) return status;
  COMPUTE("Mm", {self, mat2}, out, [=](int64_t i) { return product(self, mat2, i); });
}

OPERATOR(aclnnAddmm, Tensor self, Tensor mat1, Tensor mat2, const aclScalar* beta,
         const aclScalar* alpha, aclTensor* out, int8_t cube_math) {
  if (const aclnnStatus status = check_product(mat1, mat2, out, cube_math)) return status;
  REQUIRE(self->shape == out->shape || self->shape == Sizes{out->shape[1]});
  COMPUTE("Addmm", {self, mat1, mat2}, out, [=, start = self->expand(out->shape)](int64_t i) {
    return beta->values[0] * start[i] + alpha->values[0] * product(mat1, mat2, i);
  });
}

OPERATOR(aclnnRotaryPositionEmbedding, Tensor x, Tensor cos, Tensor sin, int64_t mode,
         aclTensor* out) {
  return rotary("Rotary", x, cos, sin, mode, nullptr, out, bytes, executor);
}

OPERATOR(aclnnRotaryPositionEmbeddingV2, Tensor x, Tensor cos, Tensor sin, int64_t mode,
         Tensor rotate, aclTensor* out) {
  return rotary("RotaryV2", x, cos, sin, mode, rotate, out, bytes, executor);
}

OPERATOR(aclnnMix, Tensor absent, Tensor optional, const aclTensorList* terms,
         const aclScalar* scalar, const aclScalarList* scalars, const aclIntArray* ints,
         const aclFloatArray* floats, const aclBoolArray* bools, char* text, aclDataType dtype,
         int8_t number, aclTensor* out) {
  REQUIRE(!absent);
  std::vector<Tensor> inputs = terms->items;
  if (optional) inputs.push_back(optional);
  std::ostringstream said;
  said << scalar << scalars->items.at(0) << scalars->items.at(1) << ints << floats << bools;
  said << "dtype=" << dtype << " number=" << int{number};
  said << " formats=" << terms->items[0]->format << "," << out->format << " ";
  COMPUTE("Mix", inputs, out, [=, said = said.str()](int64_t i) {
    report = said + text;  // The caller's text must last until now.
    double sum = 0;
    for (Tensor term : inputs) sum += (*term)[i];
    return sum;
  });
}
