// A context's threads, which share the blocks of each CPU kernel. It stands in for an OpenMP team.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "status.h"

enum { SPINS = 200 };  // The next kernel usually comes sooner than a sleeping thread would wake.

// A job hands out its own blocks, so any number of threads can do it. One that comes too late finds `work` NULL.
typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t posted, finished;
  void (*work)(void *);
  void *data;
  atomic_uint jobs, busy;
  bool is_closing;
  int helper_count;
  pthread_t *helpers;
} tw_pool;

static _Thread_local tw_pool *current_pool;

static void *help(void *data) {
  tw_pool *pool = data;
  for (unsigned seen = 0;;) {
    for (int spin = 0; spin < SPINS && pool->jobs == seen; ++spin) sched_yield();
    pthread_mutex_lock(&pool->lock);
    while (pool->jobs == seen && !pool->is_closing) pthread_cond_wait(&pool->posted, &pool->lock);
    seen = pool->jobs;
    void (*work)(void *) = pool->work;
    if (work) {
      void *job = pool->data;
      ++pool->busy;
      pthread_mutex_unlock(&pool->lock);
      work(job);
      pthread_mutex_lock(&pool->lock);
      if (--pool->busy == 0) pthread_cond_signal(&pool->finished);
    }
    const bool is_closing = pool->is_closing;
    pthread_mutex_unlock(&pool->lock);
    if (is_closing) return NULL;
  }
}

// It has the signature of GOMP_parallel, which kernels expect.
static void run_in_pool(void (*work)(void *), void *data, unsigned threads, unsigned flags) {
  (void)threads, (void)flags;
  tw_pool *pool = current_pool;
  pthread_mutex_lock(&pool->lock);
  pool->work = work, pool->data = data, ++pool->jobs;
  pthread_cond_broadcast(&pool->posted);
  pthread_mutex_unlock(&pool->lock);
  work(data);
  for (int spin = 0; spin < SPINS && pool->busy; ++spin) sched_yield();
  pthread_mutex_lock(&pool->lock);
  pool->work = NULL;
  while (pool->busy) pthread_cond_wait(&pool->finished, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
}

// The caller is one of the `threads`. If the system refuses some, the others do their work.
static void open_pool(tw_pool *pool, int threads) {
  cpu_set_t cores;
  if (threads == 0) threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  threads = MIN(threads, CPU_SETSIZE);
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->posted, NULL);
  pthread_cond_init(&pool->finished, NULL);
  pool->helpers = new_array(threads, sizeof *pool->helpers);
  while (pool->helpers && pool->helper_count < threads - 1 &&
         !pthread_create(&pool->helpers[pool->helper_count], NULL, help, pool))
    ++pool->helper_count;
}

static void close_pool(tw_pool *pool) {
  pthread_mutex_lock(&pool->lock);
  pool->is_closing = true;
  pthread_cond_broadcast(&pool->posted);
  pthread_mutex_unlock(&pool->lock);
  for (int k = 0; k < pool->helper_count; ++k) pthread_join(pool->helpers[k], NULL);
  free(pool->helpers);
  pthread_cond_destroy(&pool->finished);
  pthread_cond_destroy(&pool->posted);
  pthread_mutex_destroy(&pool->lock);
}
