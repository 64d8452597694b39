package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strings"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// trace prints the trace of a pod's IPv6 connection to a Service, which must go wrong.
func (s *story) trace(service string) {
	args := []string{"trace", "--to", s.cluster.Frontend(s.t, service, inet.IPv6).String(), "--from", "pod"}
	fmt.Printf("\n    $ proxyhealth_exporter %s\n", strings.Join(args, " "))
	cmd := s.cluster.Command(lab.ExporterBinary(s.t),
		append(args, "--settle=0s", "--node-name="+s.cluster.Name, "--kubeconfig="+s.exporter.Kubeconfig)...)
	var out []byte
	err := s.cluster.Do(func() (err error) { out, err = cmd.CombinedOutput(); return err })
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 {
		s.t.Fatalf("trace ends with %v, and not with the status 1:\n%s", err, out)
	}
	for line := range strings.Lines(string(out)) {
		fmt.Println(strings.TrimRight("    "+line, " \n"))
	}
}

// emptyChain flushes the IPv6 chain that picks a Service's endpoint, as a careless script might.
func (s *story) emptyChain(backend lab.Backend, service string) {
	rules, err := s.cluster.Rules(backend, inet.IPv6)
	pattern := `default/` + service + `:http cluster IP.* -j (KUBE-SVC-\w+)`
	command := []string{backend.IPTables(inet.IPv6), "-t", "nat", "-F"}
	if backend == lab.NFTables {
		pattern, command = `chain (service-\w+-default/`+service+`/\S+)`,
			[]string{"nft", "flush", "chain", "ip6", "kube-proxy"}
	}
	chain := regexp.MustCompile(pattern).FindStringSubmatch(rules)
	if chain == nil {
		s.t.Fatalf("no chain for %s (%v) in:\n%s", service, err, rules)
	}
	command = append(command, chain[1])
	fmt.Printf("\n    $ %s\n", strings.Join(command, " "))
	s.cluster.Run(s.t, command[0], command[1:]...)
}

// latestDamage prints what /status says of the latest change that broke a frontend.
func (s *story) latestDamage() {
	var status struct {
		Changes []struct{ Effect, Description string }
	}
	s.exporter.Eventually(s.t, func() error {
		_, body := s.exporter.Get(s.t, "/status?format=json")
		if err := json.Unmarshal([]byte(body), &status); err != nil {
			return err
		}
		if len(status.Changes) == 0 || status.Changes[0].Effect != "broke" {
			return fmt.Errorf("/status lists no change that broke a frontend: %v", status.Changes)
		}
		return nil
	})
	fmt.Printf("\n    /status: %s\n", status.Changes[0].Description)
}
