"""The bundled example, which travels to the hosts with the agent."""
