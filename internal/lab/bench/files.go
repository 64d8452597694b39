package main

import (
	"fmt"
	"strings"

	"proxyhealth_exporter/internal/lab"
)

// files measures `check` on a node's saved rules, with the objects as kubectl prints them at their longest.
func (s settings) files(t lab.TB, w *workload) {
	formats, objects := []string{"yaml", "json"}, map[string]string{}
	for _, format := range formats {
		objects[format] = w.addNode(t, "").Kubectl(t, "",
			"get", "services,endpointslices", "--all-namespaces", "--show-managed-fields", "--output="+format)
	}
	s.table(t, fmt.Sprint("`check` on files of ", w.services, " Services"), func(t lab.TB, b lab.Backend) (c column) {
		n := w.addNode(t, b)
		n.startProxy(t)
		n.proxy.Kill()
		args := []string{"check", "--objects=" + n.WriteFile(t, "node.json", n.Kubectl(t, "", "get", "node", n.Name, "--output=json"))}
		var dumps []string
		if b == lab.NFTables {
			dumps = []string{n.Run(t, "nft", "list", "ruleset")}
		} else {
			all := n.dump(t)
			dumps = all[:]
		}
		for i, rules := range dumps {
			args = append(args, "--rules="+n.WriteFile(t, fmt.Sprint("rules-", i), rules))
		}
		for _, format := range formats {
			memory, took := n.command(t, append(args, "--objects="+n.WriteFile(t, "objects."+format, objects[format]))...)
			c.add(fmt.Sprintf("Peak memory, with %d MiB of %s", len(objects[format])>>20, strings.ToUpper(format)),
				"%d MiB (%s)", memory>>20, short(took))
		}
		return c
	})
}
