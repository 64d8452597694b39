package source

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime runs fn and returns the CPU time that its thread used. Spacing polls
// by this, not by the clock, keeps a busy node from making them rare.
func CPUTime(fn func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before)
	fn()
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after)
	return time.Duration(after.Nano() - before.Nano())
}
