package nvrtc

/*
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <string.h>

enum { COUNT = 3 };
static const int signals[COUNT] = {SIGINT, SIGTERM, SIGXFSZ};
static struct sigaction saved[COUNT];

static void save_signals(void) {
	for (int i = 0; i < COUNT; i++)
		sigaction(signals[i], NULL, &saved[i]);
}

// restore_signals undoes what the library has done, and adopts what anyone else has.
static void restore_signals(const char *library) {
	for (int i = 0; i < COUNT; i++) {
		struct sigaction now;
		Dl_info owner;
		sigaction(signals[i], NULL, &now);
		if (now.sa_handler == saved[i].sa_handler && now.sa_flags == saved[i].sa_flags)
			continue;
		if (now.sa_handler == saved[i].sa_handler || (signals[i] == SIGXFSZ && now.sa_handler == SIG_IGN) ||
		    (dladdr((void *)now.sa_handler, &owner) && strcmp(owner.dli_fname, library) == 0))
			sigaction(signals[i], &saved[i], NULL);
		else
			saved[i] = now;
	}
}
*/
import "C"

import (
	"sync"
	"time"
)

// signalsSaved admits one compilation at a time, since handlers belong to the whole process.
var signalsSaved sync.Mutex

// keepSignals runs compile, and keeps the process's signal handlers as they are.
//
// NVRTC installs handlers of its own for a part of each compilation, and puts
// the old ones back with signal(2). That drops SA_ONSTACK, without which the
// next Ctrl-C crashes a Go program. So both changes are undone as soon as they are seen.
func (l *Library) keepSignals(compile func()) {
	signalsSaved.Lock()
	defer signalsSaved.Unlock()
	C.save_signals()
	done := make(chan struct{})
	go func() {
		defer close(done)
		compile()
	}()
	watch := time.NewTicker(time.Millisecond)
	defer watch.Stop()
	for running := true; running; C.restore_signals(l.name) {
		select {
		case <-watch.C:
		case <-done:
			running = false
		}
	}
}
