/* A stand-in for libnvidia-ml.so.1. Card i is 10 * (i + 1) percent busy; card 3 cannot tell, like a MIG card. */
#include <stdint.h>
#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, CARDS = 4 };
typedef struct { unsigned gpu, memory; } Utilization;

static int index_of(void *card) { return (int)(intptr_t)card - 1; }

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = CARDS; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) {
    *card = (void *)(intptr_t)(index + 1);
    return index < CARDS ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(void *card, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-cafe000%d-0000-0000-0000-000000000000", index_of(card));
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(void *card, Utilization *rates) {
    rates->gpu = rates->memory = 10 * (index_of(card) + 1);
    return index_of(card) == 3 ? NOT_SUPPORTED : SUCCESS;
}
