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
constexpr int kWarp = 32, kMaxThreads = 1024, kMaxShared = 256, kMaxProducts = 160;
constexpr Size kStackBytes = 512 << 10;

enum State { kReady, kAtShuffle, kAtWarp, kAtBarrier, kDone };
struct Copy {
  void* to;
  char data[16];
  Size bytes;
  long group;
};
struct Words {
  int at[6];
};
struct Product {
  Type types[2];
  int columns;
  void* d;
  Tile tiles[2];
  int a[2][8];  // this thread's two rows, unless they are in a tile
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
  Words shown;
  Product products[kMaxProducts];  // in flight
  int started_products;
  long product_groups;
  bool has_begun;
};

Fiber fibers[kMaxThreads], *current;
void* scheduler[5];
void (*running)();
bool reversed;
char* arena;
Size arena_bytes;
Words gathered[kWarp];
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
    require(!current->started_products, "a product was never awaited");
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
  int gathering = 0;
  for (int lane = 0; lane < lanes; ++lane) gathering += warp[lane].state == kAtWarp;
  if (gathering) {
    require(gathering == kWarp, "only a part of a warp runs an instruction that needs all of it");
    for (int lane = 0; lane < kWarp; ++lane) gathered[lane] = warp[lane].shown, warp[lane].state = kReady;
    return true;
  }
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

// Gives this thread's lane, once `gathered` has every lane's words.
int gather(Words words) {
  current->shown = words;
  wait(kAtWarp, 0);
  return (current - fibers) % kWarp;
}

const char* in_shared(Size offset, Size bytes) {
  require(offset + bytes <= arena_bytes, "a product reads outside shared memory");
  return arena + offset;
}

int size_of(Type type) { return type == tf32 ? 4 : type == bf16 || type == f16 ? 2 : 1; }

double element(Type type, const void* row, int n) {
  unsigned bits = 0;
  memcpy(&bits, static_cast<const char*>(row) + n * size_of(type), size_of(type));
  if (type == s8 || type == u8) return type == s8 ? (signed char)bits : (int)bits;
  if (type == f16) return from_float16(bits);
  return __int_as_float(type == bf16 ? bits << 16 : bits & ~0x1fff);
}

// Adds the product of two rows of 32 bytes to an accumulator.
void accumulate(const Type* types, void* d, int n, const void* a, const void* b) {
  double sum = 0;
  for (int k = 0; k < 32 / size_of(types[0]); ++k) sum += element(types[0], a, k) * element(types[1], b, k);
  if (size_of(types[0]) == 1) static_cast<unsigned*>(d)[n] += (int)sum;
  else static_cast<float*>(d)[n] += sum;
}

// Each word of `gathered` is of an 8 by 4 matrix of words. A row's two halves are in the words `first` and `second`.
void row_of(int row, int first, int second, int* words) {
  for (int n = 0; n < 8; ++n) words[n] = gathered[4 * row + n % 4].at[n < 4 ? first : second];
}

// The 32 bytes that one row of `a` or one column of `b` has along the depth.
void read_tile(Tile tile, Size index, int size, void* to) {
  const Size start = (tile.descriptor & 0x3fff) << 4, panel = (tile.descriptor >> 16 & 0x3fff) << 4;
  const Size eight_rows = (tile.descriptor >> 32 & 0x3fff) << 4, row = 256 >> (tile.descriptor >> 62);
  require(row < 256 && start % (8 * row) < row, "wgmma's tile must be swizzled, and start in the first of eight rows");
  for (Size k = 0; k < 32 / size; ++k) {
    const Size line = tile.transposes ? k : index, along = (tile.transposes ? index : k) * size;
    const Size plain = start + line / 8 * eight_rows + line % 8 * row + along / row * panel + along % row;
    memcpy(static_cast<char*>(to) + k * size, in_shared(plain ^ (plain >> 3 & (row - 16)), size), size);
  }
}

void finish(Product& own, int thread) {
  const int size = size_of(own.types[1]), lane = thread % kWarp;
  for (int half = 0; half < 2 && own.tiles[0].descriptor; ++half)
    read_tile(own.tiles[0], thread / kWarp % 4 * 16 + half * 8 + lane / 4, size, own.a[half]);
  for (int n = 0; n < own.columns / 2; ++n) {
    char b[32];
    read_tile(own.tiles[1], n / 4 * 8 + lane % 4 * 2 + n % 2, size, b);
    accumulate(own.types, own.d, n, own.a[n / 2 % 2], b);
  }
}
}  // namespace

void load_matrices(int count, bool transposes, int* to, const void* row) {
  require((Size)row % 16 == 0, "ldmatrix needs rows that are aligned to 16 bytes");
  Words words;
  memcpy(words.at, row, 16);
  const int lane = gather(words), group = lane / 4, place = lane % 4;
  for (int n = 0; n < count; ++n) {
    const Words* matrix = gathered + 8 * n;
    auto half = [&](int line) { return (unsigned)matrix[line].at[group / 2] >> 16 * (group % 2) & 0xffff; };
    to[n] = transposes ? half(2 * place) | half(2 * place + 1) << 16 : matrix[group].at[place];
  }
}

void multiply(Type first, Type second, void* d, const int* a, const int* b) {
  const int lane = gather({{a[0], a[1], a[2], a[3], b[0], b[1]}});
  const Type types[] = {first, second};
  for (int n = 0; n < 4; ++n) {
    int row[8], column[8];
    row_of(lane / 4, n / 2, n / 2 + 2, row);
    row_of(lane % 4 * 2 + n % 2, 4, 5, column);
    accumulate(types, d, n, row, column);
  }
}

void begin_products() { current->has_begun = true; }

void start_product(Type first, Type second, int columns, void* d, Tile a, const int* words, Tile b) {
  Fiber& own = *current;
  require(own.has_begun && own.started_products < kMaxProducts, "a product starts without its fence");
  const int lane = gather(words ? Words{{words[0], words[1], words[2], words[3]}} : Words{});
  Product& product = own.products[own.started_products++] = {{first, second}, columns, d, {a, b}, {}, own.product_groups};
  for (int half = 0; half < 2; ++half) row_of(lane / 4, half, half + 2, product.a[half]);
}

void commit_products() { ++current->product_groups, current->has_begun = false; }

void await_products(int pending) {
  Fiber& own = *current;
  int done = 0;
  for (; done < own.started_products && own.products[done].group < own.product_groups - pending; ++done)
    finish(own.products[done], current - fibers);
  memmove(own.products, own.products + done, (own.started_products -= done) * sizeof(Product));
}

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
  arena = static_cast<char*>(malloc(arena_bytes = shared_bytes));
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
