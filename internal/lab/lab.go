package lab

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"
)

// TB is the part of [testing.TB] that the lab needs. Programs get one from [Run].
type TB interface {
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// Patience bounds every wait. It is long because it only matters when a test is
// about to fail, or on a machine that is overloaded or emulated.
const Patience = 2 * time.Minute

// Long reports whether seeded tests should run at full length, as in `make test-long`.
func Long() bool { return os.Getenv("LAB_LONG") != "" }

// SkipIfQuick ends a test that needs a control plane, in `make test-quick`.
func SkipIfQuick(t TB) {
	if test, ok := t.(interface{ Skip(...any) }); ok && os.Getenv("LAB_QUICK") != "" {
		test.Skip("it needs a control plane")
	}
}

const (
	pollInterval    = 100 * time.Millisecond
	maxPollInterval = time.Second
)

// Eventually polls check until it returns nil, and fails with its last error
// once [Patience] is spent.
func Eventually(t TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for {
		began := time.Now()
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", Patience, err)
		}
		// A costly check must not starve what it is waiting for.
		time.Sleep(min(max(pollInterval, 2*time.Since(began)), maxPollInterval))
	}
}

// Consistently polls check for d, and fails at its first error.
func Consistently(t TB, d time.Duration, check func() error) {
	t.Helper()
	start := time.Now()
	for {
		elapsed := time.Since(start)
		if err := check(); err != nil {
			t.Fatalf("%v into %v: %v", elapsed.Round(time.Millisecond), d, err)
		}
		if elapsed >= d {
			return
		}
		time.Sleep(pollInterval)
	}
}

// Run calls f with a TB that logs to standard error, runs its cleanups, and
// returns an exit code.
func Run(f func(TB)) int {
	var s scope
	s.call(func() { f(&s) })
	for cleanup := s.pop(); cleanup != nil; cleanup = s.pop() {
		s.call(cleanup)
	}
	if s.Failed() {
		return 1
	}
	return 0
}

type scope struct {
	mu       sync.Mutex
	failed   bool
	cleanups []func()
}

// call gives f a goroutine of its own, for Fatalf to end.
func (*scope) call(f func()) {
	var wg sync.WaitGroup
	wg.Go(f)
	wg.Wait()
}

func (s *scope) pop() func() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.cleanups) == 0 {
		return nil
	}
	last := s.cleanups[len(s.cleanups)-1]
	s.cleanups = s.cleanups[:len(s.cleanups)-1]
	return last
}

func (*scope) Helper() {}

func (s *scope) Cleanup(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, f)
}

func (s *scope) Failed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failed
}

func (*scope) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (s *scope) Errorf(format string, args ...any) {
	s.Logf(format, args...)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failed = true
}

func (s *scope) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

func must(t TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
