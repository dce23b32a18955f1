// The handlers through which XLA's custom calls reach every kernel library.
//
// A call has two attributes: how many of its first inputs are launch-only numbers, and a script.
#include <memory>

#include "../../../runtime/core/buffers.h"
#include "xla.h"

namespace xla_ffi {

struct Call {
  engine::Small<void*> data;
  engine::Small<int> ranks;
  engine::Small<const int64_t*> shapes;
  int64_t numbers;
  std::string_view script;

  explicit Call(const Frame& frame) {
    for (const Buffers* side : {&frame.inputs, &frame.results}) {
      for (int64_t i = 0; i < side->count; ++i) {
        data.push_back(side->items[i]->data);
        ranks.push_back(side->items[i]->rank);
        shapes.push_back(side->items[i]->shape);
      }
    }
    if (frame.attributes.count != 2) {
      throw engine::Failure("this function was compiled with another opforge; compile it again");
    }
    const void* const* attributes = frame.attributes.items;
    numbers = *static_cast<const int64_t*>(static_cast<const Scalar*>(attributes[0])->value);
    const Text& text = *static_cast<const Text*>(attributes[1]);
    script = {text.data, text.length};
  }

  engine::Buffers buffers() {
    return {int(data.size()), data.begin(), ranks.begin(), shapes.begin()};
  }
};

// XLA has no function for copies, so they come from the driver, which it has loaded already.
class Driver {
 public:
  static void copy(void* to, const void* from, size_t bytes, void* stream) {
    static const auto call = find<void*, const void*, size_t, void*>("cuMemcpyAsync");
    check(call(to, from, bytes, stream));
  }

  static void wait(void* stream) {
    static const auto call = find<void*>("cuStreamSynchronize");
    check(call(stream));
  }

 private:
  template <typename... Arguments>
  static auto find(const char* name) -> int (*)(Arguments...) {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) throw engine::Failure(std::string("cannot find CUDA's ") + name);
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  static void check(int status) {
    if (status == 0) return;
    const char* text = nullptr;
    find<int, const char**>("cuGetErrorString")(status, &text);
    throw engine::Failure(std::string("CUDA: ") + (text ? text : "an unknown error"));
  }
};

inline void check(const Api& api, Error* error) {
  if (!error) return;
  auto reading = make<ErrorMessage>(error, nullptr, 0);
  api.error_message(&reading);
  const engine::Failure failure(std::string("XLA refused opforge's request: ") + reading.message);
  auto dropping = make<DropError>(error);
  api.drop_error(&dropping);
  throw failure;
}

template <typename Answer>
Answer ask(const Frame& frame, Error* (*function)(Question<Answer>*)) {
  auto question = make<Question<Answer>>(frame.execution, Answer{});
  check(*frame.api, function(&question));
  return question.answer;
}

// The handler does not tell XLA that it may be captured, so `capturing` stays false.
class CudaHost final : public engine::BufferHost {
 public:
  CudaHost(const Frame& frame, Call& call)
      : BufferHost(call.buffers(), {2, ask(frame, frame.api->device_index)}),
        frame_(frame),
        stream_(ask(frame, frame.api->stream)),
        numbers_(call.numbers) {
    for (size_t i = 0; i < numbers_.size(); ++i) {
      Driver::copy(&numbers_[i], call.data[i], sizeof(int64_t), stream_);
      call.data[i] = &numbers_[i];
    }
    if (!numbers_.empty()) Driver::wait(stream_);
  }

  // XLA hands memory out in the stream's order, so the kernel need not have ended.
  ~CudaHost() {
    for (Free& block : blocks_) {
      auto dropping = make<DropError>(frame_.api->free(&block));
      if (dropping.error) frame_.api->drop_error(&dropping);
    }
  }

 private:
  // XLA refuses to promise an alignment above 16, so the block has room to be rounded up.
  void* scratch(uint64_t bytes) override {
    constexpr size_t step = engine::fresh_alignment;
    auto request = make<Allocate>(frame_.execution, bytes + step, size_t{1}, nullptr);
    check(*frame_.api, frame_.api->allocate(&request));
    blocks_.push_back(make<Free>(frame_.execution, request.bytes, request.data));
    return std::align(step, bytes, request.data, request.bytes);
  }

  void copy(engine::Buffer to, engine::Buffer from, uint64_t bytes) override {
    if (bytes > 0) Driver::copy(to.data, from.data, bytes, stream_);
  }

  void* stream() override { return stream_; }

  int64_t read_length(engine::Buffer size) override {
    int64_t length;
    Driver::copy(&length, size.data, sizeof length, stream_);
    Driver::wait(stream_);
    return length;
  }

  const Frame& frame_;
  void* const stream_;
  std::vector<int64_t> numbers_;
  std::vector<Free> blocks_;
};

template <typename Run>
Error* handle(const Frame& frame, Run run) {
  if (Extension* asked = frame.head.extension; asked && asked->type == metadata_extension) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(asked)->metadata;
    metadata.version = make<Version>(major_version, minor_version);
    metadata.traits = 0;
    return nullptr;
  }
  try {
    Call call(frame);
    run(call);
    return nullptr;
  } catch (const std::exception& thrown) {
    const auto* failure = dynamic_cast<const engine::Failure*>(&thrown);
    const bool callers_fault = failure && failure->blame == engine::Failure::caller;
    auto error = make<NewError>(thrown.what(), callers_fault ? invalid_argument : internal_error);
    return frame.api->new_error(&error);
  }
}

}  // namespace xla_ffi

extern "C" OPFORGE_EXPORT xla_ffi::Error* opforge_xla_cpu(const xla_ffi::Frame* frame) {
  return handle(*frame, [](auto& call) { engine::BufferHost(call.buffers()).run(call.script); });
}

extern "C" OPFORGE_EXPORT xla_ffi::Error* opforge_xla_cuda(const xla_ffi::Frame* frame) {
  return handle(*frame, [&](auto& call) { xla_ffi::CudaHost(*frame, call).run(call.script); });
}
