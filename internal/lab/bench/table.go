package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
)

// column is one backend's figures. Every column of a table has the same rows.
type column []figure

type figure struct{ name, value string }

func (c *column) add(name, format string, args ...any) {
	*c = append(*c, figure{name, fmt.Sprintf(format, args...)})
}

func (c *column) addRatio(name string, part, whole time.Duration) {
	c.add(name, "%.3g (%s ÷ %s)", part.Seconds()/whole.Seconds(), short(part), short(whole))
}

func (c *column) addShares(name string, s shares) {
	c.add(name, "%.2g (%.2g%% ÷ %.0f%%)", s.exporter/s.proxy, 100*s.exporter, 100*s.proxy)
}

func (c *column) addMemory(exporter, proxy int) {
	c.add("Peak memory ÷ kube-proxy's", "%.2f (%d ÷ %d MiB)", float64(exporter)/float64(proxy), exporter>>20, proxy>>20)
}

func (c *column) addLoads(name string, l [2]load) {
	c.add(name, "%.3g, %.1f KiB (%.3g, %.1f KiB)", l[0].requests, l[0].bytes/1024, l[1].requests, l[1].bytes/1024)
}

func short(d time.Duration) string {
	if d < time.Second {
		return fmt.Sprintf("%.3g ms", d.Seconds()*1000)
	}
	return fmt.Sprintf("%.3g s", d.Seconds())
}

// table measures each backend in turn, and prints those that didn't fail. Each column is logged as it is ready.
func (s settings) table(t lab.TB, title string, measure func(lab.TB, lab.Backend) column) {
	var backends []lab.Backend
	var columns []column
	for _, b := range s.backends {
		start := time.Now()
		t.Logf("%s: measuring %s", title, b)
		var c column
		if lab.Run(func(t lab.TB) { c = measure(t, b) }) != 0 {
			t.Errorf("%s: %s failed", title, b)
			continue
		}
		backends, columns = append(backends, b), append(columns, c)
		t.Logf("%s took %s: %q", b, short(time.Since(start)), c)
	}
	if len(columns) > 0 {
		printTable(os.Stdout, title, backends, columns)
	}
}

func printTable(w io.Writer, title string, backends []lab.Backend, columns []column) {
	var b strings.Builder
	row := func(name string, cell func(i int) string) {
		b.WriteString("| " + name + " |")
		for i := range columns {
			b.WriteString(" " + cell(i) + " |")
		}
		b.WriteString("\n")
	}
	row(title, func(i int) string { return string(backends[i]) })
	row("---", func(int) string { return "---" })
	for n, f := range columns[0] {
		row(f.name, func(i int) string { return columns[i][n].value })
	}
	_, _ = io.WriteString(w, b.String()+"\n")
}
