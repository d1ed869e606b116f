// Picks the processor's level, and runs a kernel on it.
#include <sys/mman.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { STACK_SCRATCH = 8192, HUGE_PAGE = 2 << 20 };
int64_t tvmops_run(void* kernel, const void* arguments, int threads, void* parallel);

static int cpu_target = -1;

// Returns 1 to 4 for x86-64 and its later levels. Any other kind of processor has only level 1.
static int processor_level(void) {
#ifdef __x86_64__
#define HAS(found, wanted) (((found) & (wanted)) == (wanted))
  enum { AVX_STATE = 0x6, AVX512_STATE = 0xe6 };  // The registers that the system must save.
  unsigned basic = 0, extended = 0, structured = 0, saved = 0, unused;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
  __get_cpuid_count(7, 0, &unused, &structured, &unused, &unused);
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  if (!HAS(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B) ||
      !HAS(extended, bit_LAHF_LM))
    return 1;
  if (!HAS(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) || !HAS(extended, bit_LZCNT) ||
      !HAS(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !HAS(saved, AVX_STATE))
    return 2;
  unsigned avx512 = bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return HAS(structured, avx512) && HAS(saved, AVX512_STATE) ? 4 : 3;
#else
  return 1;
#endif
}

__attribute__((constructor)) static void pick_level(void) {
  int count;
  const Target* all = targets(&count);
  int own_level = processor_level();
  while (count--)
    if (all[count].level >= 0 && all[count].level <= own_level) cpu_target = count;
}

static Text held_targets(void) {
  int count;
  const Target* all = targets(&count);
  Text names = {""};
  for (int n = 0; n < count; ++n) append(&names, "%s%s", n ? ", " : "", all[n].name);
  return names;
}

static int choose_for_cpu(Call* call) {
  if (cpu_target >= 0) return choose(call, cpu_target, 0);
  return UNAVAILABLE(
      "%s is on the CPU, but the library has no code for this processor: it has %s. Export "
      "it with `--target cpu`, or on such a machine with `--target native`.",
      call->first->name, held_targets().text);
}

static void fill_on_cpu(char* to, const Piece* piece) {
  int64_t bytes = piece->count * piece->size;
  if (bytes) memcpy(to, piece->from ?: &piece->bits, piece->size);
  for (int64_t done = piece->size; done < bytes; done *= 2)
    memcpy(to + done, to, min_int64_t(done, bytes - done));
}

static int run_on_cpu(Call* call, Word* arguments, const Scratch* scratch) {
  _Alignas(PIECE_ALIGNMENT) char small[STACK_SCRATCH];
  char *memory = small, *heap = NULL;
  if (scratch->bytes > sizeof small) {
    if (scratch->bytes > MOST_ELEMENTS || !(heap = malloc(scratch->bytes + PIECE_ALIGNMENT)))
      return lacks_memory(call);
    memory = heap + -(uintptr_t)heap % PIECE_ALIGNMENT;
    if (scratch->bytes >= 2 * HUGE_PAGE)
      madvise(heap + -(uintptr_t)heap % HUGE_PAGE, scratch->bytes - HUGE_PAGE, MADV_HUGEPAGE);
  }
  for (const Piece* piece = scratch->pieces; piece < scratch->pieces + scratch->count; ++piece) {
    piece->argument->i = (intptr_t)(memory + piece->offset);
    fill_on_cpu(memory + piece->offset, piece);
  }
  int threads = thread_count();
  int64_t status =
      tvmops_run(call->kernel->entry, arguments, threads, threads > 1 ? openmp() : NULL);
  free(heap);
  return status < 0 ? lacks_memory(call) : status ? explain_fault(call, status) : 0;
}
