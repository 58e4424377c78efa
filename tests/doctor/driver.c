/* Stands in for libcuda and NVML, with 16 GiB cards. Environment variables set up the faults of NVML's first card.
   CUDA lists them in the opposite order, as it does when the last is the fastest. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
struct process { unsigned pid; u64 used_bytes; unsigned instances[2]; };

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int of_card(void *card, const char *name, int otherwise) { return card == (void *)1 ? setting(name, otherwise) : otherwise; }
static u64 used_bytes(void *card) { return (u64)of_card(card, "CARD_USED_GIB", 0) << 30; }

int cuInit(unsigned flags) { sleep(setting("CUDA_SLEEP", 0)); return setting("CUDA_STATUS", 0); }
int cuDriverGetVersion(int *version) { *version = setting("CUDA_UP_TO", 12020); return 0; }
int cuDeviceGetCount(int *count) { *count = getenv("CUDA_VISIBLE_DEVICES") ? 1 : setting("CARDS", 1); return 0; }
int cuDeviceGet(int *device, int index) { *device = index + setting("CUDA_VISIBLE_DEVICES", 0); return 0; }

int cuDeviceGetUuid_v2(char *octets, int device) {
  memset(octets, setting("MIG", 0), 16);
  octets[15] = setting("CARDS", 1) - device;
  return 0;
}

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "535.1"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = setting("CARDS", 1); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = (void *)(index + 1L); return 0; }
int nvmlDeviceGetName(void *card, char *text, unsigned size) { strcpy(text, "Test card"); return 0; }
int nvmlDeviceGetUUID(void *card, char *text, unsigned size) { sprintf(text, "GPU-00000000-0000-0000-0000-%012lx", (long)card); return 0; }
int nvmlDeviceGetUtilizationRates(void *card, unsigned *percents) { *percents = of_card(card, "CARD_LOAD", 0); return 0; }
int nvmlDeviceGetMaxPcieLinkGeneration(void *card, unsigned *generation) { *generation = 4; return 0; }
int nvmlDeviceGetMaxPcieLinkWidth(void *card, unsigned *lanes) { *lanes = 16; return 0; }
int nvmlDeviceGetCurrPcieLinkWidth(void *card, unsigned *lanes) { *lanes = setting("CARD_LANES", 16); return 0; }

int nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) {
  *major = of_card(card, "CARD_CAPABILITY", 86) / 10;
  *minor = of_card(card, "CARD_CAPABILITY", 86) % 10;
  return 0;
}

int nvmlDeviceGetMemoryInfo(void *card, u64 *total_free_used) {
  total_free_used[0] = 16ULL << 30;
  total_free_used[1] = total_free_used[0] - used_bytes(card);
  total_free_used[2] = used_bytes(card);
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *count, struct process *processes) {
  *count = used_bytes(card) > 0;
  if (!*count) return 0;
  if (!processes) return 7; /* NVML_ERROR_INSUFFICIENT_SIZE */
  processes->pid = setting("CARD_HOLDER", 1);
  processes->used_bytes = used_bytes(card);
  return 0;
}
