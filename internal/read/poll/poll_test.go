package poll

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

// script runs a loop whose n-th read is reads[n], a second after the one before.
func script(t *testing.T, reads ...func() (int, error)) (l *Loop[int], notified *int) {
	notified = new(int)
	l = New(Options[int]{
		Deadline: 10 * time.Second,
		Rest:     func(Round) time.Duration { return time.Second },
		Notify:   func() { *notified++ },
		Changed:  func(before, after int) bool { return before != after },
		Read: func(context.Context, int) (int, error) {
			if len(reads) == 0 {
				return 0, ErrSkipped
			}
			read := reads[0]
			reads = reads[1:]
			return read()
		},
	})
	go l.Run(t.Context())
	synctest.Wait()
	return l, notified
}

func gives(n int, err error) func() (int, error) { return func() (int, error) { return n, err } }

func after(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestAReadThatIgnoresItsDeadlineStillShowsAsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, release := time.Now(), make(chan struct{})
		l, notified := script(t, gives(1, nil), func() (int, error) { <-release; return 0, errors.New("late") }, gives(2, nil))
		after(11 * time.Second)
		if r := l.Latest(); r.Status.Up() || r.Value != 1 || !r.Status.AsOf.Equal(start) || *notified != 2 {
			t.Errorf("at the deadline: %+v after %d notices", r, *notified)
		}
		close(release)
		after(time.Second)
		if r := l.Latest(); !r.Status.Up() || r.Value != 2 || r.Status.Errors != 1 {
			t.Errorf("after the next read: %+v", r)
		}
	})
}

func TestFailedAndSkippedReadsKeepTheValueAndItsAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		l, notified := script(t, gives(1, nil), gives(1, nil), gives(9, errors.New("broken")))
		after(time.Minute)
		r := l.Latest()
		if r.Value != 1 || r.Status.AsOf.Sub(start) != time.Second || r.Status.Errors != 1 || *notified != 2 {
			t.Errorf("%+v after %d notices", r, *notified)
		}
	})
}
