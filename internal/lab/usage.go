package lab

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// Usage is what a process has used of the machine.
type Usage struct {
	// CPU includes the children that have ended.
	CPU time.Duration
	// RSS and PeakRSS are in bytes, and leave children out.
	RSS, PeakRSS int
}

// Usage reads the process's use so far.
func (p *Process) Usage(t TB) Usage {
	t.Helper()
	read := func(name string) string {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.PID(), name))
		if err != nil {
			t.Fatalf("read a process's usage: %v", err)
		}
		return string(text)
	}
	number := func(s string) int {
		n, err := strconv.Atoi(s)
		if err != nil {
			t.Fatalf("read a process's usage: %v", err)
		}
		return n
	}
	var u Usage
	// utime, stime, cutime and cstime follow the name, in hundredths of a second.
	stat := read("stat")
	for _, ticks := range strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])[11:15] {
		u.CPU += time.Duration(number(ticks)) * 10 * time.Millisecond
	}
	s := readStatus(p.PID())
	u.RSS, u.PeakRSS = s.rss, s.peakRSS
	return u
}
