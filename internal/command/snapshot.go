package command

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/capture"
	"proxyhealth_exporter/internal/read/kernel/nft"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/report"
)

const (
	// answerWait is how long the exporter, and kube-proxy's health ports, may take to answer.
	answerWait    = 10 * time.Second
	maxStatusSize = 64 << 20
)

// Snapshot is the snapshot command. It returns 0 once the file is whole, whatever the
// node's state, and otherwise CantTell. It says on stderr what the file lacks.
func Snapshot(ctx context.Context, c *config.Config, stdout, stderr io.Writer) (int, error) {
	if err := checkDestination(c, stdout); err != nil {
		return CantTell, err
	}
	var (
		write func(io.Writer) error
		err   error
	)
	if c.Input.Saved() {
		write, err = capture.Pack(ctx, filesOf(c))
	} else {
		write, err = packNode(ctx, c, stderr)
	}
	if err != nil {
		return afterError(ctx, err, stdout)
	}
	if c.Snapshot.File == "-" {
		err = write(stdout)
	} else {
		err = capture.WriteFile(c.Snapshot.File, write)
	}
	if err != nil {
		return CantTell, err
	}
	return 0, nil
}

func checkDestination(c *config.Config, stdout io.Writer) error {
	if c.Snapshot.File == "-" {
		if f, ok := stdout.(*os.File); ok {
			if _, err := unix.IoctlGetTermios(int(f.Fd()), unix.TCGETS); err == nil {
				return errors.New("a snapshot is binary, and a terminal would damage it; redirect it, or name a file")
			}
		}
		return nil
	}
	target, _ := os.Stat(c.Snapshot.File)
	for _, path := range slices.Concat(c.Input.Rules, c.Input.Objects) {
		if input, err := os.Stat(path); err == nil && os.SameFile(input, target) {
			return fmt.Errorf("--file: %s is also an input, which would be lost", path)
		}
	}
	return nil
}

// packNode gathers this node's evidence. A broken node is when it matters most, so
// a source that fails is recorded as such, and only having no rules at all is an error.
func packNode(ctx context.Context, c *config.Config, stderr io.Writer) (func(io.Writer) error, error) {
	node, stop, err := readNode(ctx, c)
	if err != nil {
		return nil, err
	}
	defer stop()
	first, err := node.whole(ctx)
	if err != nil {
		return nil, err
	}
	recent, err := node.look(ctx, c, first)
	if err != nil {
		return nil, err
	}

	e := &capture.Evidence{IPTables: map[ruleset.TableID]string{}}
	var statusErr, nftErr error
	e.Status, statusErr = exporterStatus(ctx, c)
	e.NFTables, nftErr = nft.Save(ctx)
	legacyErrs := node.listLegacy(ctx, first, e.IPTables)
	ipsetErr := e.ReadIPSets(ctx)
	// The API comes last, so that it has every change that the rules have.
	if e.Snapshot, err = node.whole(ctx); err != nil {
		return nil, err
	}
	e.Details = node.Details(ctx, e.Snapshot, c.Conntrack)
	e.Details.Traffic = recent
	if ctx.Err() != nil {
		return nil, errInterrupted
	}
	for _, f := range inet.Families() {
		for i := range e.Rules[f] {
			switch r := &e.Rules[f][i]; {
			case r.Source == source.NFTables:
				r.Status = source.Status{}.Record(e.At, nftErr)
			case r.Source == source.Legacy && legacyErrs[f] != nil:
				r.Status = source.Status{}.Record(e.At, legacyErrs[f])
			}
		}
	}
	gaps := gapsOf(e.Snapshot)
	if e.NFTables == nil && len(e.IPTables) == 0 && len(gaps) > 0 {
		return nil, errors.New("no rules could be read, so no snapshot was written: " + gaps[0])
	}
	if ipsetErr != nil {
		gaps = append(gaps, fmt.Sprintf("some ipsets: %q", ipsetErr))
	}
	if statusErr != nil {
		gaps = append(gaps, fmt.Sprintf("a running exporter's history: %q", statusErr))
	}
	for _, gap := range gaps {
		_, _ = fmt.Fprintln(stderr, "The snapshot lacks", gap)
	}
	return e.Write, nil
}

// gapsOf names each source that failed, with the cause.
func gapsOf(s *snapshot.Snapshot) (gaps []string) {
	add := func(name source.Name, status source.Status) {
		if gap := fmt.Sprintf("the source %s: %q", name, status.Err); status.Failing() && !slices.Contains(gaps, gap) {
			gaps = append(gaps, gap)
		}
	}
	for _, r := range slices.Concat(s.Rules[:]...) {
		add(r.Source, r.Status)
	}
	add(source.Host, s.HostStatus)
	add(source.API, s.API.Status)
	add(source.KubeProxy, s.KubeProxy.Status)
	if !s.API.Given {
		gaps = append(gaps, "the API's objects: give --kubeconfig")
	}
	return gaps
}

// look reads what takes a verdict to ask for: the answers of the healthCheckNodePorts, which later snapshots then hold,
// and what recent connections did.
func (r *reader) look(
	ctx context.Context, c *config.Config, s *snapshot.Snapshot,
) (recent inet.PerFamily[traffic.Summary], _ error) {
	settings := verdict.Settings{StaleAfter: c.StaleAfter, StaleAfterFixed: true, Ignored: c.IgnoreServices}
	judged := report.New(s, verdict.NewJudge(settings).Next(s, nil))
	addConntrack(ctx, c, judged, netip.Addr{})
	var addrs []netip.AddrPort
	for f := range judged.Families {
		recent[f], addrs = judged.Families[f].Traffic, append(addrs, judged.Families[f].HealthAddrs...)
	}
	return recent, r.awaitHealthPorts(ctx, addrs, s)
}

// awaitHealthPorts has the readers ask some healthCheckNodePorts, and waits for their answers.
func (r *reader) awaitHealthPorts(ctx context.Context, addrs []netip.AddrPort, s *snapshot.Snapshot) error {
	r.AskHealthPorts(kubeproxy.HealthPorts{All: addrs}, true)
	unanswered := func(a netip.AddrPort) bool { return s.HealthAnswers[a].At.IsZero() }
	for deadline := time.Now().Add(answerWait); slices.ContainsFunc(addrs, unanswered) && time.Now().Before(deadline); {
		if !source.Sleep(ctx, lookEvery) {
			return errInterrupted
		}
		var err error
		if s, err = r.whole(ctx); err != nil {
			return err
		}
	}
	return nil
}

// listLegacy adds the text of each legacy table that the verdict uses.
func (r *reader) listLegacy(
	ctx context.Context, s *snapshot.Snapshot, to map[ruleset.TableID]string,
) (errs inet.PerFamily[error]) {
	for _, f := range inet.Families() {
		for _, t := range s.Tables(f) {
			if t.ID.Engine != ruleset.XTables || t.ID.Family != f {
				continue
			}
			if lines, err := r.Legacy().Listing(ctx, t.ID); err != nil {
				errs[f] = fmt.Errorf("list table %s: %w", t.ID.Name, err)
			} else {
				to[t.ID] = strings.Join(lines, "\n") + "\n"
			}
		}
	}
	return errs
}

// exporterStatus returns the /status of an exporter that has the same --web.listen-address. It asks only on loopback.
func exporterStatus(ctx context.Context, c *config.Config) ([]byte, error) {
	host, port, err := net.SplitHostPort((*c.Web.WebListenAddresses)[0])
	if err != nil {
		return nil, err
	}
	if a, err := netip.ParseAddr(host); err != nil || !a.IsLoopback() {
		host = "127.0.0.1"
	}
	url := "http://" + net.JoinHostPort(host, port) + "/status?format=json"
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	client := &http.Client{
		Timeout: answerWait, Transport: &http.Transport{DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxStatusSize))
	var status struct{ Families json.RawMessage }
	if err != nil || json.Unmarshal(body, &status) != nil || status.Families == nil {
		return nil, fmt.Errorf("%s gave no status, but code %d; it may need TLS or a password", url, response.StatusCode)
	}
	return body, nil
}
