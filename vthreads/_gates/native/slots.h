/* What slots.c and thread_locals.c offer to each other and to imports.c. */
#pragma once
#include "gates.h"

#pragma GCC visibility push(hidden)

/* slots.c */
int signal_condition(pthread_cond_t *condition);

/* thread_locals.c */
extern THREAD_LOCAL bool used_thread_locals;
void *find_thread_local(void *index);
int set_specific(pthread_key_t key, const void *value);
int set_tss(Py_tss_t *key, void *value);
void bind_for_thread_locals(void);

#pragma GCC visibility pop
