// The callbacks through which one launch uses a framework's memory, stream and threads.
#pragma once

#include <stdexcept>

#include "arguments.h"
#include "pool.h"

namespace engine {

// The engine's one exception. A host may throw its own through the engine.
struct Failure : std::runtime_error {
  enum Blame { kernel, caller } blame;
  std::string fix;

  explicit Failure(const std::string& text, Blame blame = kernel, std::string fix = "")
      : runtime_error(text), blame(blame), fix(std::move(fix)) {}
};

struct Threads {
  using Loop = int32_t (*)(int64_t begin, int64_t end, int64_t grain, OpforgeLoopBody, void*);
  int count = 1;
  Loop loop = nullptr;  // The framework's parallel loop. Without one, the engine's pool serves.
};

// A context with its own room for a message.
struct Context : OpforgeContext {
  char text[1024];

  Context() : OpforgeContext{} {
    text[0] = text[sizeof text - 1] = '\0';
    size = sizeof(OpforgeContext);
    message = text;
    message_capacity = sizeof text - 1;
    parallel_for = [](const OpforgeContext* self, int64_t count, int64_t grain,
                      OpforgeLoopBody body, void* closure) {
      if (count <= 0) return;
      if (self->threads == 1) return body(0, count, closure);
      if (!self->host) return pool().run(self->threads, count, grain, body, closure);
      reinterpret_cast<Threads::Loop>(self->host)(0, count, grain, body, closure);
    };
  }
  Context(const Context&) = delete;

  void use(Threads lent) {
    threads = lent.count;
    host = reinterpret_cast<void*>(lent.loop);
  }
};

// A tensor's memory, and the front end's own name for it.
struct Buffer {
  void* data;
  void* handle;
};

// All that a kernel is given for one launch. It can be launched again while its memory lives.
struct Frame {
  Context context;
  OpforgeValue values[OPFORGE_MAX_ARGUMENTS];
  Small<OpforgeTensor> tensors;
  Small<Buffer> own;   // The caller's tensors, then the outputs.
  Small<Buffer> seen;  // The same, with a copy in the place of each that has one.

  Frame() {}
};

class Plan;

class Host {
 public:
  // Memory that lives until the launch returns. A plan numbers its requests, and always makes the
  // same ones: the outputs that are present, the workspace if there is one, and then the copies.
  virtual Buffer allocate(size_t number, uint64_t bytes) = 0;
  // Copies values. One side is dense, and the other has the layout that the front end gave.
  virtual void copy(Buffer to, Buffer from, uint64_t bytes) = 0;
  virtual Threads threads() = 0;
  virtual void* stream() { return nullptr; }
  // Whether that stream is being captured into a graph.
  virtual bool capturing() { return false; }
  // The length of a bounded output. Where memory is a device's, this waits for it.
  virtual int64_t read_length(Buffer size) { return *static_cast<const int64_t*>(size.data); }
  virtual void shorten(Buffer& /*output*/, int64_t /*length*/) {}
  // Enters the kernel, for a front end that has a lock to let go of first.
  virtual int32_t enter(const Plan& plan, Frame& frame);

 protected:
  ~Host() = default;
};

}  // namespace engine
