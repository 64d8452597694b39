// Package fleet asks a cluster's exporters from an operator's machine, for `kubectl proxyhealth`.
//
// Everything goes through the API server, so it needs no route to the nodes. It reads the exporters' public JSON and
// shares only their way of printing it, so that one plugin works with every release and builds on every system. What a
// node says is not trusted: it is bounded in size, and reaches the terminal only as printable text.
package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
)

// The exit codes, which are those of the exporter's check command.
const (
	ExitOK = iota
	ExitWrong
	ExitUnknown
)

// worse joins two exit codes: what is certainly wrong outweighs what is unknown.
func worse(a, b int) int {
	if a == ExitWrong || b == ExitWrong {
		return ExitWrong
	}
	return max(a, b)
}

const (
	// nodeTimeout is how long a node has to answer, and listTimeout the API server to give one page.
	nodeTimeout = 10 * time.Second
	listTimeout = time.Minute
)

// Client reaches the exporters of one cluster.
type Client struct {
	cfg       *rest.Config
	api       *rest.RESTClient
	http      *http.Client
	namespace string
	// timeout is the user's own limit for each request, or zero.
	timeout time.Duration

	mu     sync.Mutex
	logins map[string]func() (login, error) // by the Secret's namespace and name
}

// NewClient returns a Client that looks for exporters in a namespace, or in all if that is empty.
func NewClient(cfg *rest.Config, namespace string) (*Client, error) {
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	c := &Client{
		cfg: rest.CopyConfig(cfg), namespace: namespace, timeout: cfg.Timeout,
		logins: map[string]func() (login, error){},
	}
	c.cfg.APIPath, c.cfg.GroupVersion = "/api", &corev1.SchemeGroupVersion
	c.cfg.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	c.cfg.AcceptContentTypes = runtime.ContentTypeProtobuf + ", " + runtime.ContentTypeJSON
	c.cfg.QPS, c.cfg.Timeout = -1, 0 // each caller bounds its own concurrency and time
	transport, err := rest.TransportFor(c.cfg)
	if err != nil {
		return nil, err
	}
	c.http = &http.Client{
		Transport: transport,
		// A node could otherwise send the user's credentials anywhere.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	c.api, err = rest.RESTClientForConfigAndClient(c.cfg, c.http)
	return c, err
}

// within bounds ctx by the user's limit, or else by the given one.
func (c *Client) within(ctx context.Context, usual time.Duration) (context.Context, context.CancelFunc) {
	limit := cmp.Or(c.timeout, usual)
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("no answer within %v", limit))
}

// list calls each for every object of a resource, page by page, so that a large cluster is never in memory at once.
func list[T any](ctx context.Context, c *Client, namespace, resource string, o metav1.ListOptions, each func(T)) error {
	pages := pager.New(func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
		ctx, cancel := c.within(ctx, listTimeout)
		defer cancel()
		return c.api.Get().NamespaceIfScoped(namespace, namespace != "").Resource(resource).
			VersionedParams(&o, metav1.ParameterCodec).Do(ctx).Get()
	})
	err := pages.EachListItemWithAlloc(ctx, o, func(o runtime.Object) error {
		object, ok := o.(T)
		if !ok {
			return fmt.Errorf("the API server sent a %T", o)
		}
		each(object)
		return nil
	})
	return right{"list", resource, namespace}.explain(err)
}

// right is what RBAC must allow for a request. As an error, it is one that the user lacks.
type right struct{ verb, resource, namespace string }

func (r right) Error() string {
	text := fmt.Sprintf("you lack the right to %s %s", r.verb, r.resource)
	if r.namespace != "" {
		text += " in namespace " + r.namespace
	}
	return text
}

// explain returns the right itself if err is its refusal. It goes by the server's words, because client-go keeps no
// more of a refused exec or port-forward, and because an admission policy answers 403 too.
func (r right) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case strings.Contains(err.Error(), " cannot "+r.verb+" resource "):
		return r
	}
	return fmt.Errorf("%s %s: %w", r.verb, r.resource, err)
}

func lacksRight(err error) bool {
	_, ok := errors.AsType[right](err)
	return ok
}
