package lab

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"reflect"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Object is a pointer to a Service, EndpointSlice, Node or Namespace.
type Object = metav1.Object

// APIError is a refusal by the API server.
type APIError struct {
	Code    int
	Message string
}

func (e *APIError) Error() string { return fmt.Sprintf("%s (HTTP %d)", e.Message, e.Code) }

func isNotFound(err error) bool {
	refusal, ok := errors.AsType[*APIError](err)
	return ok && refusal.Code == http.StatusNotFound
}

// Request calls the API as the administrator. It sends in and fills out as
// JSON; either may be nil.
func (a *API) Request(method, path string, in, out any) error {
	var body bytes.Buffer
	if in != nil {
		if err := json.NewEncoder(&body).Encode(in); err != nil {
			return err
		}
	}
	req, err := http.NewRequest(method, "https://"+APIAddr+path, &body)
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", "Bearer "+AdminToken)
	req.Header.Set("Content-Type", "application/json")
	resp, err := a.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	switch {
	case err != nil:
		return err
	case resp.StatusCode >= http.StatusMultipleChoices:
		return &APIError{Code: resp.StatusCode,
			Message: fmt.Sprintf("%s %s: %s", method, path, bytes.TrimSpace(answer))}
	case out == nil:
		return nil
	}
	reflect.ValueOf(out).Elem().SetZero()
	return json.Unmarshal(answer, out)
}

func collection(o Object) string {
	namespace := "/namespaces/" + cmp.Or(o.GetNamespace(), metav1.NamespaceDefault)
	switch o.(type) {
	case *corev1.Service:
		return "/api/v1" + namespace + "/services"
	case *discoveryv1.EndpointSlice:
		return "/apis/discovery.k8s.io/v1" + namespace + "/endpointslices"
	case *corev1.Node:
		return "/api/v1/nodes"
	case *corev1.Namespace:
		return "/api/v1/namespaces"
	}
	panic(fmt.Sprintf("lab: %T is not an Object; use Request or Kubectl", o))
}

func resource(o Object) string { return collection(o) + "/" + o.GetName() }

// Apply creates or replaces each object, with a Service's load-balancer status,
// and overwrites it with what the server stored. A replaced Service keeps its
// ClusterIPs and NodePorts.
func (a *API) Apply(t TB, objects ...Object) {
	t.Helper()
	must(t, a.TryApply(objects...))
}

// TryApply is [API.Apply] for other goroutines than the test's.
func (a *API) TryApply(objects ...Object) error {
	for _, o := range objects {
		if err := a.apply(o); err != nil {
			return err
		}
	}
	return nil
}

func (a *API) apply(o Object) error {
	o.SetResourceVersion("")
	o.SetUID("")
	svc, isService := o.(*corev1.Service)
	var status corev1.ServiceStatus
	if isService {
		status = *svc.Status.DeepCopy()
	}
	err := a.Request(http.MethodPut, resource(o), o, o)
	if isNotFound(err) {
		err = a.Request(http.MethodPost, collection(o), o, o)
	}
	if err != nil || !isService || svc.Spec.Type != corev1.ServiceTypeLoadBalancer ||
		reflect.DeepEqual(status, svc.Status) {
		return err
	}
	svc.Status = status
	return a.Request(http.MethodPut, resource(o)+"/status", o, o)
}

// Delete removes each object that exists.
func (a *API) Delete(t TB, objects ...Object) {
	t.Helper()
	must(t, a.TryDelete(objects...))
}

// TryDelete is [API.Delete] for other goroutines than the test's.
func (a *API) TryDelete(objects ...Object) error {
	for _, o := range objects {
		if err := a.Request(http.MethodDelete, resource(o), nil, nil); err != nil && !isNotFound(err) {
			return err
		}
	}
	return nil
}
