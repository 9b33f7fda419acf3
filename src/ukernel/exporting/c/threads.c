/* The pool is generated code that calls Python's portable threads. Here they are, on POSIX's.
   They are hidden, so a Python in the same process keeps its own. */
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

_Alignas(UK_SEAT_BYTES) char uk_pool[(UK_MAX_THREADS + 1) * UK_SEAT_BYTES];

static size_t stack_bytes; /* only the thread that has the pool touches this */

/* A child has no workers. With an empty pool, its next job starts them. */
static void empty_the_pool(void) { memset(uk_pool, 0, sizeof uk_pool); }

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, empty_the_pool);
}

int PyGILState_Ensure(void) { return 0; }
void PyGILState_Release(int state) { (void)state; }
int PyThread_get_thread_native_id(void) { return 0; }
size_t PyThread_get_stacksize(void) { return stack_bytes; }

int PyThread_set_stacksize(size_t bytes) {
    stack_bytes = bytes;
    return 0;
}

sem_t *PyThread_allocate_lock(void) {
    sem_t *lock = malloc(sizeof *lock);
    if (lock) sem_init(lock, 0, 1);
    return lock;
}

int PyThread_acquire_lock(sem_t *lock, int waits) {
    (void)waits;
    while (sem_wait(lock) && errno == EINTR) continue;
    return 1;
}

void PyThread_release_lock(sem_t *lock) { sem_post(lock); }

/* A worker blocks every signal, so that the program's own threads get them. */
int PyThread_start_new_thread(void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all, before;
    if (pthread_attr_init(&attributes)) return -1;
    pthread_attr_setstacksize(&attributes, stack_bytes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error ? -1 : 0;
}
