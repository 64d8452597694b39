package fleet

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Name identifies a pod or a Service. It is a flag's value.
type Name struct{ Namespace, Name string }

// Set reads NAMESPACE/NAME.
func (n *Name) Set(text string) error {
	namespace, name, _ := strings.Cut(strings.TrimSpace(text), "/")
	if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return fmt.Errorf("must have the form %s", n.Type())
	}
	*n = Name{namespace, name}
	return nil
}

// Type is what the usage shows.
func (*Name) Type() string { return "NAMESPACE/NAME" }

func (n Name) String() string {
	if n == (Name{}) {
		return ""
	}
	return n.Namespace + "/" + n.Name
}
