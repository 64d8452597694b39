package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/show/shell"
	"proxyhealth_exporter/internal/show/terminal"
)

// maxEndpoints bounds those of a family that are followed. Each takes a trace, which lists the cluster's Services.
const maxEndpoints = 4

// fromNode is the origin of a pod on the host's network.
const fromNode = "node"

// PodTrace is one pod's connections to a target, through the nodes at both ends. Its JSON fields are public.
type PodTrace struct {
	Pod  string `json:"pod"`
	Node string `json:"node"`
	To   string `json:"to"`
	// Result and Conclusion are those of the worst path, which is the first.
	Result     Result  `json:"result"`
	Conclusion string  `json:"conclusion"`
	Paths      []*Path `json:"paths"`
	// Skipped counts the endpoints that were not followed.
	Skipped int      `json:"endpoints_skipped"`
	Notes   []string `json:"notes"`
}

// Result is what becomes of a connection.
type Result string

// The results.
const (
	StoppedAtClient   Result = "stopped_on_client_node"
	StoppedAtEndpoint Result = "stopped_on_endpoint_node"
	Unanswered        Result = "unanswered"
	CantTell          Result = "unknown"
	Passes            Result = "passes"
)

func (r Result) rank() int {
	return slices.Index([]Result{StoppedAtClient, StoppedAtEndpoint, Unanswered, CantTell, Passes}, r)
}

// Path is the way to one frontend, and on to one of its endpoints if the client's node sends it there.
type Path struct {
	Family   string `json:"ip_family"`
	To       string `json:"to"`
	Endpoint string `json:"endpoint,omitempty"`
	// Pod and Node are the endpoint's, and SeenAs is the address that it sees the client at.
	Pod        string `json:"pod,omitempty"`
	Node       string `json:"node,omitempty"`
	SeenAs     string `json:"seen_as,omitempty"`
	Masquerade bool   `json:"masquerade"`
	// Recent counts the pod's own connections if OfPod is set, and otherwise all from its node.
	Recent *Counts `json:"recent_connections,omitempty"`
	OfPod  bool    `json:"recent_connections_are_of_pod,omitempty"`

	Result      Result         `json:"result"`
	Description string         `json:"description"`
	Rule        *terminal.Rule `json:"rule,omitempty"`
	// Command shows each step on the node where the connection stops, or that can't tell.
	Command string `json:"command,omitempty"`

	// start is the trace on the client's node.
	start *frontendTrace
}

// tracer runs trace on a node.
type tracer func(ctx context.Context, node string, conn Connection) (*traced, error)

// TraceFromPod follows a pod's connection through its own node, and then through those of a few endpoints.
func (c *Client) TraceFromPod(ctx context.Context, name Name, conn Connection) (*PodTrace, error) {
	var pod corev1.Pod
	getCtx, cancel := c.within(ctx, listTimeout)
	defer cancel()
	if err := c.api.Get().Namespace(name.Namespace).Resource("pods").Name(name.Name).Do(getCtx).Into(&pod); err != nil {
		return nil, right{"get", "pods", name.Namespace}.explain(err)
	}
	return traceFromPod(ctx, c.traceAsData, &pod, conn)
}

func traceFromPod(ctx context.Context, trace tracer, pod *corev1.Pod, conn Connection) (*PodTrace, error) {
	t := &PodTrace{Pod: pod.Namespace + "/" + pod.Name, Node: pod.Spec.NodeName, To: conn.To, Notes: []string{}}
	sources, err := sourcesOf(pod, conn.To)
	if err != nil {
		return nil, fmt.Errorf("the pod %s %w", t.Pod, err)
	}
	starts, err := t.start(ctx, trace, sources, conn)
	if err != nil {
		return nil, fmt.Errorf("can't trace on %s, the node of %s: %w", t.Node, t.Pod, err)
	}
	var onward []*Path
	for _, family := range familyNames() {
		var candidates []*Path
		for i := range starts {
			if starts[i].Family == family {
				candidates = append(candidates, t.branchesOf(&starts[i])...)
			}
		}
		chosen := choose(candidates)
		onward, t.Skipped = append(onward, chosen...), t.Skipped+len(candidates)-len(chosen)
	}
	t.finish(ctx, trace, onward)
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	if t.Paths = append(t.Paths, onward...); len(t.Paths) == 0 {
		return nil, errNoTrace
	}
	slices.SortStableFunc(t.Paths, func(a, b *Path) int { return cmp.Compare(a.Result.rank(), b.Result.rank()) })
	t.Result, t.Conclusion = t.Paths[0].Result, t.conclusion()
	return t, nil
}

// sourcesOf returns what to give --from: each of the pod's addresses that the target can be reached from.
func sourcesOf(pod *corev1.Pod, target string) (sources []string, _ error) {
	switch phase := pod.Status.Phase; {
	case phase == corev1.PodSucceeded || phase == corev1.PodFailed:
		return nil, errors.New("has ended, and another may have its address")
	case pod.Spec.NodeName == "" || len(pod.Status.PodIPs) == 0:
		return nil, errors.New("has no address yet")
	case pod.Spec.HostNetwork:
		return []string{fromNode}, nil
	}
	host, _, _ := strings.Cut(target, "/")
	to, _ := netip.ParseAddrPort(strings.TrimSpace(host))
	for _, ip := range pod.Status.PodIPs {
		if from, err := netip.ParseAddr(ip.IP); err == nil && (!to.IsValid() || from.Is4() == to.Addr().Unmap().Is4()) {
			sources = append(sources, from.String())
		}
	}
	if len(sources) == 0 {
		return nil, fmt.Errorf("has no address in the family of %s", target)
	}
	return sources, nil
}

// start traces on the pod's own node, one address at a time, since an exporter's memory limit has room for one command.
func (t *PodTrace) start(ctx context.Context, trace tracer, sources []string, conn Connection) ([]frontendTrace, error) {
	var (
		all     []frontendTrace
		lacking error
	)
	for _, conn.From = range sources {
		switch said, err := trace(ctx, t.Node, conn); {
		case err != nil && strings.Contains(err.Error(), terminal.NoRulesFor): // the Service may have the other family
			lacking = err
		case err != nil:
			return nil, err
		case said.Node == "":
			return nil, errors.New("the exporter on this node is too old for --from-pod; upgrade it")
		default:
			all = append(all, said.Traces...)
			t.addNotes(said.Notes)
		}
	}
	if len(all) == 0 {
		return nil, lacking
	}
	// A pod that calls a Service by its name gets a ClusterIP.
	isOther := func(f frontendTrace) bool { return f.Kind != "ClusterIP" }
	if clusterIPs := slices.DeleteFunc(slices.Clone(all), isOther); len(clusterIPs) > 0 {
		return clusterIPs, nil
	}
	return all, nil
}

func (t *PodTrace) addNotes(notes []string) {
	for _, note := range notes {
		if note = t.Node + ": " + note; !slices.Contains(t.Notes, note) {
			t.Notes = append(t.Notes, note)
		}
	}
}

// branchesOf adds a path for what ends on the pod's own node, and returns one for each branch that leaves it.
func (t *PodTrace) branchesOf(start *frontendTrace) (onward []*Path) {
	for _, b := range start.Branches {
		if b.leaves() && !slices.ContainsFunc(onward, func(p *Path) bool { return p.Endpoint == b.Endpoint }) {
			onward = append(onward, &Path{
				Family: start.Family, To: start.To, Endpoint: b.Endpoint, Pod: b.Pod, Node: b.Node, SeenAs: b.SeenAs,
				Masquerade: b.Masquerade, Recent: cmp.Or(b.OfClient, b.Recent), OfPod: b.OfClient != nil, start: start,
			})
		}
	}
	p := &Path{Family: start.Family, To: start.To, Command: start.command(t.Node)}
	switch {
	case len(onward) > 0 && (start.Correct == nil || *start.Correct):
		return onward
	case start.Correct == nil:
		p.Result, p.Description = CantTell, start.doubt(t.Node)
	default:
		how := "is stopped"
		if !slices.ContainsFunc(start.Branches, func(b branch) bool { return b.Verdict != "forward" || b.BlockedBy != "" }) {
			how = "goes wrong"
		}
		p.Result, p.Rule = StoppedAtClient, start.faultyRule()
		p.Description = fmt.Sprintf("it %s on %s, the client's node: %s", how, t.Node, start.Description)
	}
	t.Paths = append(t.Paths, p)
	return onward
}

// doubt words a trace that can't tell on the client's node.
func (t *frontendTrace) doubt(client string) string {
	return fmt.Sprintf("can't tell on %s, the client's node: %s", client, t.Description)
}

// command returns the one that repeats the trace on its node.
func (t *frontendTrace) command(node string) string {
	return command(node, Connection{To: t.To, From: t.From})
}

func command(node string, conn Connection) string {
	return shell.Command(append([]string{"kubectl", "proxyhealth", "trace", node}, conn.flags()...)...)
}

// choose picks the endpoints to follow: the unanswered first, and then those that add a port or a node.
func choose(candidates []*Path) (chosen []*Path) {
	left := slices.Clone(candidates)
	for len(left) > 0 && len(chosen) < maxEndpoints {
		repeats := func(p *Path) (n int) {
			for _, c := range chosen {
				n += 2*one(c.To == p.To) + one(c.Node == p.Node)
			}
			return n
		}
		best := slices.MinFunc(left, func(a, b *Path) int {
			return cmp.Or(cmp.Compare(b.unanswered(), a.unanswered()), cmp.Compare(repeats(a), repeats(b)))
		})
		chosen, left = append(chosen, best), slices.DeleteFunc(left, func(p *Path) bool { return p == best })
	}
	return chosen
}

func one(is bool) int {
	if is {
		return 1
	}
	return 0
}

func (p *Path) unanswered() int { return cmp.Or(p.Recent, &Counts{}).Unanswered }

// finish follows each path on its endpoint's node. Nodes work side by side, each on one path at a time.
func (t *PodTrace) finish(ctx context.Context, trace tracer, paths []*Path) {
	byNode := map[string][]*Path{}
	for _, p := range paths {
		byNode[p.Node] = append(byNode[p.Node], p)
	}
	var wg sync.WaitGroup
	for _, paths := range byNode {
		wg.Go(func() {
			for _, p := range paths {
				p.follow(ctx, trace, t.Node)
			}
		})
	}
	wg.Wait()
}

// follow gives a path that leaves the client's node its result.
func (p *Path) follow(ctx context.Context, trace tracer, client string) {
	var doubt string
	if p.start.Correct == nil {
		doubt, p.Command = p.start.doubt(client), p.start.command(client)
	}
	if p.Node == "" || p.Node == client { // the first trace has seen all that any can
		p.conclude(client, doubt)
		return
	}
	_, protocol, _ := strings.Cut(p.To, "/")
	conn := Connection{To: p.Endpoint + "/" + protocol, From: p.SeenAs}
	said, err := (*traced)(nil), errors.New("it is not known which address the connection comes from")
	if p.SeenAs != "" {
		said, err = trace(ctx, p.Node, conn)
	}
	const doubtAtEnd = "%s would pass it, but can't tell on %s, the endpoint's node: %v"
	switch {
	case err != nil:
		p.conclude(client, cmp.Or(doubt, fmt.Sprintf(doubtAtEnd, client, p.Node, err)))
	case said.Traces[0].Correct == nil:
		p.Command = cmp.Or(p.Command, command(p.Node, conn))
		p.conclude(client, cmp.Or(doubt, fmt.Sprintf(doubtAtEnd, client, p.Node, said.Traces[0].Description)))
	case *said.Traces[0].Correct:
		p.conclude(client, doubt)
	default:
		p.Result, p.Rule, p.Command = StoppedAtEndpoint, said.Traces[0].faultyRule(), command(p.Node, conn)
		p.Description = fmt.Sprintf("it is stopped on %s, the endpoint's node: %s", p.Node, said.Traces[0].Description)
	}
}

// ExitCode is 1 if a connection is stopped or goes unanswered, and otherwise 2 if that can't be told.
func (t *PodTrace) ExitCode() int {
	switch t.Result {
	case Passes:
		return ExitOK
	case CantTell:
		return ExitUnknown
	default:
		return ExitWrong
	}
}
