/* What slots.c offers to imports.c. */
#pragma once
#include "gates.h"

__attribute__((visibility("hidden"))) int signal_condition(pthread_cond_t *condition);
