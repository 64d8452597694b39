package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

const mebibyte = 1 << 20

func ratio(part, whole time.Duration) string {
	return fmt.Sprintf("%.3g (%s ÷ %s)", part.Seconds()/whole.Seconds(), short(part), short(whole))
}

func short(d time.Duration) string {
	if d < time.Second {
		return fmt.Sprintf("%.3g ms", d.Seconds()*1000)
	}
	return fmt.Sprintf("%.3g s", d.Seconds())
}

func both(loads [2]load) string {
	return fmt.Sprintf("%.3g, %.1f KiB (%.3g, %.1f KiB)", loads[0].requests, loads[0].bytes/1024, loads[1].requests, loads[1].bytes/1024)
}

func printTable(w io.Writer, services int, results []result) {
	var b strings.Builder
	row := func(name string, cell func(result) string) {
		b.WriteString("| " + name + " |")
		for _, r := range results {
			b.WriteString(" " + cell(r) + " |")
		}
		b.WriteString("\n")
	}
	row(fmt.Sprint(services, " Services"), func(r result) string { return string(r.backend) })
	row("---", func(result) string { return "---" })
	row("Start to first verdict ÷ dump", func(r result) string { return ratio(r.firstVerdict, r.dump) })
	row("Scrape ÷ dump", func(r result) string { return ratio(r.scrape, r.dump) })
	row("CPU when idle, share of one core", func(r result) string { return fmt.Sprintf("%.2f%%", 100*r.idleCPU) })
	row("CPU at one endpoint change a second ÷ kube-proxy's", func(r result) string {
		return fmt.Sprintf("%.2g (%.1f%% ÷ %.0f%%)", r.churnCPU/r.proxyChurnCPU, 100*r.churnCPU, 100*r.proxyChurnCPU)
	})
	row("Peak memory ÷ kube-proxy's", func(r result) string {
		return fmt.Sprintf("%.2f (%d ÷ %d MiB)", float64(r.memory)/float64(r.proxyMemory), r.memory/mebibyte, r.proxyMemory/mebibyte)
	})
	row("Kernel change to metrics", func(r result) string { return short(r.reaction) })
	row("kube-proxy's sync time with ÷ without the exporter", func(r result) string {
		return fmt.Sprintf("%.2f (%s ÷ %s)", r.syncWith.Seconds()/r.syncWithout.Seconds(), short(r.syncWith), short(r.syncWithout))
	})
	row("The same, lowest and highest round", func(r result) string {
		return fmt.Sprintf("%.2f, %.2f", slices.Min(r.syncRatios), slices.Max(r.syncRatios))
	})
	row("Series", func(r result) string { return fmt.Sprint(r.series) })
	row("Memory at the end", func(r result) string { return fmt.Sprint(r.steadyMemory/mebibyte, " MiB") })
	row("CPU for a burst of 100 changes", func(r result) string { return short(r.burstCPU) })
	row("API requests and bytes at start (kube-proxy's)", func(r result) string { return both(r.atStart) })
	row("The same, each idle minute", func(r result) string { return both(r.idle) })
	row("The same, for each endpoint change", func(r result) string { return both(r.perChange) })
	_, _ = io.WriteString(w, b.String()+"\n")
}
