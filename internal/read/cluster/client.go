package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/common/version"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	clienttransport "k8s.io/client-go/transport"

	"proxyhealth_exporter/internal/read/source"
)

// maxRetryAfter bounds how long one answer can keep the exporter from asking again.
const maxRetryAfter = 2 * time.Minute

var errSilent = errors.New("the API server did not answer in time")

// client lists and watches through client-go's REST client. It knows three types, so that the binary does not carry
// every API group.
type client struct {
	*transport
	base *url.URL
	rest *rest.RESTClient

	mu        sync.Mutex
	notBefore time.Time // the end of the latest Retry-After
}

func newClient(cfg *rest.Config, t timing) (*client, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion, &corev1.Service{}, &corev1.Node{})
	scheme.AddKnownTypes(discoveryv1.SchemeGroupVersion, &discoveryv1.EndpointSlice{})
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)

	cfg = rest.CopyConfig(cfg)
	cfg.UserAgent = strings.TrimSuffix("proxyhealth_exporter/"+version.Version, "/")
	cfg.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	cfg.AcceptContentTypes = runtime.ContentTypeProtobuf + ", " + runtime.ContentTypeJSON
	cfg.QPS = -1 // every caller has a pace of its own
	if cfg.BearerTokenFile != "" {
		// Unlike the default wrapper, this one rereads the file after a 401.
		cfg.Wrap(clienttransport.ResettableTokenSourceWrapTransport(
			clienttransport.NewCachedFileTokenSource(cfg.BearerTokenFile)))
		cfg.BearerToken, cfg.BearerTokenFile = "", ""
	}
	base, _, err := rest.DefaultServerUrlFor(cfg)
	if err != nil {
		return nil, err
	}
	c := &client{transport: &transport{cfg: cfg, timing: t, servers: newServers(base)}, base: base}
	if err := c.reconnect(); err != nil {
		return nil, err
	}
	authenticated, err := rest.HTTPWrappersForConfig(cfg, c.transport)
	if err != nil {
		return nil, err
	}
	c.rest, err = rest.UnversionedRESTClientForConfigAndClient(cfg, &http.Client{
		Transport: authenticated,
		// The wrappers would hand the token to any host.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	})
	return c, err
}

// request leaves retries to the caller, because client-go's would hide from the view that the API is failing.
func (c *client) request(k kind, o metav1.ListOptions) *rest.Request {
	o.LabelSelector, o.FieldSelector = k.labels, k.fields
	return c.rest.Get().AbsPath(k.group).NamespaceIfScoped(k.namespace, k.namespace != "").Resource(k.plural).
		SpecificallyVersionedParams(&o, metav1.ParameterCodec, metav1.SchemeGroupVersion).MaxRetries(0)
}

// list reads a list object by object, passing each through keep. Call awaitTurn first.
func (c *client) list(ctx context.Context, k kind, o metav1.ListOptions, keep func(item) item) (listing, error) {
	ctx, x := observe(ctx)
	body, err := c.request(k, o).Stream(ctx)
	if err != nil {
		return listing{}, c.failure(ctx, x, err)
	}
	defer body.Close()
	var l listing
	object := k.newObject()
	meta, err := readList(body, func(decode decoder) error {
		reset(object)
		err := decode(object)
		l.items = append(l.items, keep(k.trim(object)))
		return err
	})
	l.version, l.next = revision(meta.ResourceVersion), meta.Continue
	return l, c.failure(ctx, x, err)
}

// watch opens a watch. Call awaitTurn first.
func (c *client) watch(ctx context.Context, k kind, o metav1.ListOptions) (watch.Interface, *exchange, error) {
	ctx, x := observe(ctx)
	o.Watch = true
	events, err := c.request(k, o).Watch(ctx)
	// Where the connection broke, client-go gives no error, and a watch that has already ended.
	return events, x, c.failure(ctx, x, cmp.Or(x.err, err))
}

// failure returns the cause of a request's error, and takes note of a Retry-After.
func (c *client) failure(ctx context.Context, x *exchange, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	seconds, _ := apierrors.SuggestsClientDelay(err) // an error inside a watch has no header
	if wait := min(max(x.retryAfter, time.Duration(seconds)*time.Second), maxRetryAfter); wait > 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		if until := time.Now().Add(source.Jitter(wait)); until.After(c.notBefore) {
			c.notBefore = until
		}
	}
	return cmp.Or(x.err, err) // without the URL, whose query differs at each try
}

// pause returns how much longer the server has asked to be left alone.
func (c *client) pause() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return max(time.Until(c.notBefore), 0)
}

// awaitTurn waits out every Retry-After, whichever request it answered.
func (c *client) awaitTurn(ctx context.Context) error {
	for wait := c.pause(); wait > 0; wait = c.pause() {
		if !source.Sleep(ctx, wait) {
			return errors.New("the API server has asked for a pause")
		}
	}
	return nil
}

// statusCode returns the HTTP code with which the server refused a request, or 0.
func statusCode(err error) int {
	// client-go dresses its own failure to read a watch as a 500.
	e, ok := errors.AsType[*apierrors.StatusError](err)
	if ok && !apierrors.HasStatusCause(err, "ClientWatchDecoding") {
		return int(e.Status().Code)
	}
	return 0
}

// expired reports whether the server can't serve the version that was asked for, so that only a list will help.
func expired(err error) bool {
	return statusCode(err) == http.StatusGone || apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
}

// requestError is a failed request, as one line of bounded length.
type requestError struct {
	request string
	cause   error
}

func (e *requestError) Unwrap() error { return e.cause }

func (e *requestError) Error() string {
	text := fmt.Sprintf("%.300s", oneLine(e.cause.Error()))
	if code := statusCode(e.cause); code != 0 {
		text = fmt.Sprintf("the API server answered %d %s: %s", code, http.StatusText(code), text)
	}
	return e.request + ": " + text
}
