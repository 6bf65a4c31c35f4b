"""`tensorcast serve`: the OpenAI API in a front-end process, over engines in processes of their own."""
