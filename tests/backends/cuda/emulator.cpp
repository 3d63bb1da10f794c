// Runs each thread of a block as a fiber. A thread runs until it must wait, and a warp until it reaches a barrier,
// which is the order most likely to expose a missing one.
//
// usage: program forward|reverse FILE...    Each file is one buffer, and is rewritten at the end.
#include "emulator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

emulator::Triple threadIdx, blockIdx;

namespace emulator {
void** buffers;

namespace {
constexpr int kWarp = 32, kMaxThreads = 1024, kMaxShared = 256;
constexpr Size kStackBytes = 512 << 10;

enum State { kReady, kAtShuffle, kAtBarrier, kDone };
struct Copy {
  void* to;
  char data[16];
  Size bytes;
  long group;
};
struct Fiber {
  void* resume[5];
  bool started;
  State state;
  int line, gap;
  unsigned mask;
  unsigned long long sent, received;
  Copy* copies;  // in flight, oldest first
  int copying, room;
  long groups;
};

Fiber fibers[kMaxThreads], *current;
void* scheduler[5];
void (*running)();
bool reversed;
char* arena;
void* poisoned[kMaxShared];
int poisoned_count;

void require(bool condition, const char* problem, int line = 0) {
  if (condition) return;
  fprintf(stderr, "%s (line %d, block %u,%u,%u)\n", problem, line, blockIdx.x, blockIdx.y, blockIdx.z);
  _Exit(1);
}

int nth(int n, int count) { return reversed ? count - 1 - n : n; }
Triple unflatten(unsigned n, Triple shape) { return {n % shape.x, n / shape.x % shape.y, n / shape.x / shape.y}; }

// ucontext only starts a fiber: swapcontext makes a system call at every switch, and confuses AddressSanitizer.
__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void wait(State state, int line) {
  current->state = state;
  current->line = line;
  if (!__builtin_setjmp(current->resume)) jump(scheduler);
}

void serve() {
  for (;;) {
    running();
    require(!current->copying, "a copy was never awaited");
    wait(kDone, 0);
  }
}

__attribute__((noinline)) void resume(Fiber* fiber) {
  current = fiber;
  if (__builtin_setjmp(scheduler)) return;
  if (current->started) jump(current->resume);
  static ucontext_t context;
  static char stacks[kMaxThreads][kStackBytes];
  current->started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[current - fibers];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Completes the shuffles at which a warp's lanes are waiting. Returns whether there were any.
bool exchange(Fiber* warp, int lanes) {
  bool any = false;
  for (int lane = 0; lane < lanes; ++lane) {
    Fiber& own = warp[lane];
    if (own.state != kAtShuffle) continue;
    int source = lane ^ own.gap;
    require(own.mask >> lane & own.mask >> source & 1, "a shuffle uses a lane outside its mask", own.line);
    for (int n = 0; n < kWarp; ++n) {
      bool joins = n < lanes && warp[n].state == kAtShuffle && warp[n].line == own.line && warp[n].mask == own.mask;
      require(joins || !(own.mask >> n & 1), "divergent shuffle", own.line);
    }
    own.received = warp[source].sent;
    any = true;
  }
  for (int lane = 0; lane < lanes; ++lane)
    if (warp[lane].state == kAtShuffle) warp[lane].state = kReady;
  return any;
}

void run_block(Triple block) {
  int threads = block.x * block.y * block.z, warps = (threads + kWarp - 1) / kWarp;
  do {
    for (int n = 0; n < threads; ++n) fibers[n].state = kReady;
    for (int w = 0; w < warps; ++w) {
      int first = nth(w, warps) * kWarp, lanes = threads - first < kWarp ? threads - first : kWarp;
      do {
        for (int lane = 0; lane < lanes; ++lane) {
          int n = first + nth(lane, lanes);
          threadIdx = unflatten(n, block);
          if (fibers[n].state == kReady) resume(&fibers[n]);
        }
      } while (exchange(&fibers[first], lanes));
    }
    for (int n = 1; n < threads; ++n)
      require(fibers[n].line == fibers[0].line, "divergent barrier", fibers[n].line ? fibers[n].line : fibers[0].line);
  } while (fibers[0].state != kDone);
}
}  // namespace

void barrier(int line) { wait(kAtBarrier, line); }

unsigned long long shuffle(unsigned mask, unsigned long long bits, int gap, int line) {
  current->mask = mask;
  current->sent = bits;
  current->gap = gap;
  wait(kAtShuffle, line);
  return current->received;
}

void poison_shared(void* start, Size bytes) {
  for (int n = 0; n < poisoned_count; ++n)
    if (poisoned[n] == start) return;
  require(poisoned_count < kMaxShared, "too many shared arrays");
  poisoned[poisoned_count++] = memset(start, 0xff, bytes);  // NaN
}

void start_copy(void* to, const void* from, Size bytes) {
  Fiber& own = *current;
  if (own.copying == own.room) own.copies = static_cast<Copy*>(realloc(own.copies, (own.room += 256) * sizeof(Copy)));
  Copy& copy = own.copies[own.copying++] = {to, {}, bytes, own.groups};
  memcpy(copy.data, from, bytes);
  memset(to, 0xff, bytes);
}

void commit_copies() { ++current->groups; }

void await_copies(int pending) {
  Fiber& own = *current;
  int done = 0;
  for (; done < own.copying && own.copies[done].group < own.groups - pending; ++done)
    memcpy(own.copies[done].to, own.copies[done].data, own.copies[done].bytes);
  memmove(own.copies, own.copies + done, (own.copying -= done) * sizeof(Copy));
}

char* dynamic_shared() { return arena; }

void launch(Triple grid, Triple block, Size shared_bytes, void (*kernel)()) {
  require(block.x * block.y * block.z <= kMaxThreads, "too many threads");
  running = kernel;
  arena = static_cast<char*>(malloc(shared_bytes));
  int blocks = grid.x * grid.y * grid.z;
  for (int n = 0; n < blocks; ++n) {
    blockIdx = unflatten(nth(n, blocks), grid);
    poisoned_count = 0;
    poison_shared(arena, shared_bytes);
    run_block(block);
  }
  free(arena);
}
}  // namespace emulator

int main(int count, char** words) {
  using namespace emulator;
  reversed = !strcmp(words[1], "reverse");
  buffers = new void*[count];
  Size* sizes = new Size[count];
  FILE** files = new FILE*[count];
  for (int n = 0; n < count - 2; ++n) {
    require((files[n] = fopen(words[n + 2], "r+b")), "cannot open a buffer");
    fseek(files[n], 0, SEEK_END);
    sizes[n] = ftell(files[n]);
    rewind(files[n]);
    require(fread(buffers[n] = malloc(sizes[n]), 1, sizes[n], files[n]) == sizes[n], "cannot read a buffer");
  }
  run_launches();
  for (int n = 0; n < count - 2; ++n) {
    rewind(files[n]);
    require(fwrite(buffers[n], 1, sizes[n], files[n]) == sizes[n] && !fclose(files[n]), "cannot write a buffer");
  }
  _Exit(0);
}
